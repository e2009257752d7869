"""From streams to the rows and batches that recipes train on."""
