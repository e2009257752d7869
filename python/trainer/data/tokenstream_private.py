"""The private names of tokenstream that the trainer uses. The two ship in one wheel."""

from tokenstream._data import Data, Request, cache_folder
from tokenstream._options import ReadOptions
from tokenstream._prepare import _uniform_tables as uniform_tables

__all__ = ["Data", "ReadOptions", "Request", "cache_folder", "uniform_tables"]
