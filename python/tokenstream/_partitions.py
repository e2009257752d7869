"""Columns that are kept in the names of folders, as Hive's `key=value`."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?0*[0-9]{1,10}")


def find_partitions(
    files: Sequence[Path], searched: Iterable[Path], is_asked_for: Callable[[str], bool]
) -> dict[str, Any]:
    """The partition columns of `files`, in the form that the engine takes.

    Data may merely lie under a folder such as `mode=a`. So a key is a column only if it is below
    one of the `searched` folders, has several values, or is asked for by name.
    """
    numbers: dict[str, int] = {}
    # Far cheaper than `Path.parent`, and there may be a million files.
    of_files = [numbers.setdefault(str(file).rpartition("/")[0], len(numbers)) for file in files]
    roots = {os.path.normpath(folder) for folder in searched}
    folders = [os.path.normpath(folder) for folder in numbers]
    found = [_pairs(folder) for folder in folders]
    inside = {key for folder in folders for key in _pairs(_part_below(roots, folder))}

    columns = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs):
        values = [pairs.get(key) for pairs in found]
        if key in inside or len(set(values) - {None}) > 1 or is_asked_for(key):
            columns[key] = _typed([None if value == _NULL else value for value in values])
    return {
        "names": list(columns),
        "values": list(zip(*columns.values(), strict=True)),
        "folders": of_files if columns else [],
    }


def _pairs(folder: str) -> dict[str, str]:
    names = (name.partition("=") for name in folder.split("/"))
    return {_decoded(key): _decoded(value) for key, sign, value in names if key and sign}


def _decoded(name: str) -> str:
    return unquote(os.fsencode(name))


def _part_below(roots: set[str], folder: str) -> str:
    """What follows the outermost of `roots` that holds `folder`."""
    ends = (slash.start() for slash in re.finditer("/", folder))
    return next((folder[end:] for end in ends if folder[:end] in roots), "")


def _typed(values: list[str | None]) -> Sequence[int | str | None]:
    """Integers if all fit in 32 bits, which is pyarrow's rule."""
    present = (value for value in values if value is not None)
    if all(_INTEGER.fullmatch(value) and -(2**31) <= int(value) < 2**31 for value in present):
        return [None if value is None else int(value) for value in values]
    return values
