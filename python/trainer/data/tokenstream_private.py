"""The private names of tokenstream that the trainer uses. The two ship in one wheel."""

from typing import Any

from tokenstream._cache import SOURCES, cache_folder
from tokenstream._checks import ReadOptions
from tokenstream._data import Data, Request
from tokenstream._errors import check_version
from tokenstream._manifest import file_sha256
from tokenstream._messages import is_url
from tokenstream._report import PrintableUsage

__all__ = [
    "SOURCES",
    "Data",
    "PrintableUsage",
    "ReadOptions",
    "Request",
    "cache_folder",
    "check_version",
    "file_sha256",
    "is_url",
    "uniform_tables",
]


def uniform_tables(*arguments: Any) -> Any:
    # Only here, so that training runs on a machine without polars.
    from tokenstream import _tables

    return _tables.uniform_tables(*arguments)
