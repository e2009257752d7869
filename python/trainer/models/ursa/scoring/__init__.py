"""Scoring a student against its teacher."""
