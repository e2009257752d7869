"""Interprets the names of files and folders: which are data, and which are partition columns."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenstream import _native

#: Names that folders and globs pass over.
CLUTTER = re.compile(
    r"[._].*|~\$.*|readme.*"
    r"|(licen[cs]e|notice|copying|changelog|citation|requirements|(check|md5|sha\d*)sums?)"
    r"([-. ].*)?\.txt",
    re.IGNORECASE | re.DOTALL,
)
_PACKING = re.compile(r"\.(gz|zst|zstd|bz2|xz|lz4)\Z", re.IGNORECASE)
_MEDIA = re.compile(
    r".*\.(jpe?g|png|webp|gif|bmp|tiff?|avif|heic|svg|mp4|m4[av]|mov|mkv|webm|avi|mpe?g"
    r"|wav|mp3|flac|ogg|opus|aac|np[yz]|pth?|safetensors)",
    re.IGNORECASE | re.DOTALL,
)
_HOLDS_NO_ROWS = re.compile(
    r".*\.(md|rst|pdf|html?|cff|py|ipynb|sh|ya?ml|toml|ini|cfg|log|lock|crc|md5|sha\d*|bak|idx)"
    r"|(.*[_.-])?(infos?|config|stats|state|dict|meta(data)?|schema|tokenizer|croissant)\.json"
    r"|(licen[cs]e|notice|copying|changelog|citation|(check|md5|sha\d*)sums?)(-\w+)?"
    r"|makefile|thumbs\.db",
    re.IGNORECASE | re.DOTALL,
)

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?0*[0-9]{1,10}")


def unpacked(name: str) -> str:
    """Return the name without its compression suffix."""
    return _PACKING.sub("", name)


def is_data(name: str) -> bool:
    return _native.is_data_file(name)


def is_badly_packed(name: str) -> bool:
    """Return whether this names a data file whose compression is not supported."""
    return is_data(unpacked(name)) and not is_data(name) and not CLUTTER.fullmatch(name)


def is_packed_json(name: str) -> bool:
    return unpacked(name) != name and unpacked(name).lower().endswith(".json")


def may_hold_rows(left_out: Iterable[str], read: Collection[str]) -> list[str]:
    """Return the left-out files that are not media, documents or another file's sidecar."""
    left_out = list(left_out)
    described = {_stem(name) for name in (*read, *filter(_MEDIA.fullmatch, left_out))}
    return [name for name in left_out if _stem(name) not in described and _is_suspect(name)]


def _is_suspect(name: str) -> bool:
    if name.startswith((".", "~$")):
        return False
    if CLUTTER.fullmatch(name):
        return is_data(name) and not name.lower().endswith(".txt")
    return not _HOLDS_NO_ROWS.fullmatch(unpacked(name))


def _stem(name: str) -> str:
    stem, _, suffix = unpacked(name).rpartition(".")
    # `part.1` and `rows.jsonl-00001-of-00010` have a number where a suffix would be.
    return stem if stem and suffix.isalnum() and not suffix.isdigit() else name


def find_partitions(
    files: Sequence[Path], searched: Iterable[Path], is_asked_for: Callable[[str], bool]
) -> dict[str, Any]:
    """Return the columns in Hive's `key=value` folder names, as the engine takes them.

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
    """Return the part of `folder` below the outermost of `roots` that contains it."""
    ends = (slash.start() for slash in re.finditer("/", folder))
    return next((folder[end:] for end in ends if folder[:end] in roots), "")


def _typed(values: list[str | None]) -> Sequence[int | str | None]:
    """Convert the values to integers if all fit in 32 bits, as pyarrow does."""
    present = (value for value in values if value is not None)
    if all(_INTEGER.fullmatch(value) and -(2**31) <= int(value) < 2**31 for value in present):
        return [None if value is None else int(value) for value in values]
    return values
