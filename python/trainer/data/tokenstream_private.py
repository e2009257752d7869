"""The private names of tokenstream that the trainer uses. The two ship in one wheel."""

from typing import Any

from tokenstream._cache import SOURCES
from tokenstream._data import Data, Request, cache_folder
from tokenstream._manifest import file_sha256
from tokenstream._options import ReadOptions
from tokenstream._usage import PrintableUsage

__all__ = [
    "SOURCES",
    "Data",
    "PrintableUsage",
    "ReadOptions",
    "Request",
    "cache_folder",
    "file_sha256",
    "uniform_tables",
]


def uniform_tables(*arguments: Any) -> Any:
    # Only here, so that training runs on a machine without polars.
    from tokenstream._prepare import _uniform_tables

    return _uniform_tables(*arguments)
