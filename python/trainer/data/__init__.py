"""Turn streams and tables into the rows and batches that recipes train on."""
