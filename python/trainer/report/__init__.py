"""A page about some runs, which a browser opens from a folder. It knows no recipe."""
