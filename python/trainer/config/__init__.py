"""Typed settings: their schema, how files and overrides fill it, and foreign formats."""
