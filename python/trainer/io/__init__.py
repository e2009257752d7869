"""Reading and writing files: small ones, weights, media and the hub."""
