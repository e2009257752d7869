"""Files, locks, weights, media and the terminal."""
