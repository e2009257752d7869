"""A causal language model on scientific text, with a curriculum and four auxiliary losses."""
