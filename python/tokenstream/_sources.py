"""From what a user writes as a source to a list of files on this machine."""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tokenstream._errors import FileError, SettingsError
from tokenstream._manifest import Manifest
from tokenstream._messages import warn
from tokenstream._mirror import Mirror
from tokenstream._remote import Stores, concurrently
from tokenstream._repeats import without_repeats
from tokenstream._search import Found, Search, matches
from tokenstream._urls import is_url, redact

PathLike: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = PathLike | Sequence[PathLike] | Mapping[Any, float]

_WEIGHT_UNITS = 2**32
_LONGEST_NAME = 255


@dataclass
class Source:
    """The files behind one cursor of a stream."""

    label: str
    #: Its share of a mixture, in parts of 2³².
    weight: int
    #: For a remote file, its mirror.
    files: list[Path]
    #: The prepared folders among them.
    manifests: dict[Path, Manifest]
    #: The other folders that were searched.
    folders: list[Path]
    #: The files with the links and copies that were left out, if any were.
    with_repeats: list[Path] | None


def find_sources(
    source: SourceLike,
    *,
    cache_dir: Path,
    threads: int = 1,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> list[Source]:
    """One `Source`, or one for each part of a mixture."""
    parts = list(source.items()) if isinstance(source, Mapping) else [(source, 1.0)]
    for part, weight in parts:
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            cause = f"must be a positive number, not {weight!r}"
            raise SettingsError(f"the weight of {_label(part)} {cause}")
    mirror = Mirror(cache_dir, threads, progress)
    stores = Stores(mirror.folder)
    try:
        searches = [_search(part, stores, mirror) for part, _ in parts]
    except OSError as error:
        raise error if isinstance(error, FileError) else FileError(str(error)) from None
    if not parts or not all(searches):
        raise SettingsError("the source is an empty list")
    mirror.fetch(node for part in searches for found in part for node in found.files)

    total = math.fsum(weight for _, weight in parts)
    sources = []
    for (part, weight), results in zip(parts, searches, strict=True):
        manifests = {path: one for found in results for path, one in found.manifests.items()}
        for folder, manifest in manifests.items():
            manifest.paths(folder)
        _say_left_out(results)
        files = [node.path for node in without_repeats(results)]
        folders = [folder for found in results for folder in found.folders()]
        share = max(1, round(float(weight) / total * _WEIGHT_UNITS))
        every = [node for found in results for node in found.files]
        with_repeats = [node.path for node in every] if len(every) > len(files) else None
        sources.append(Source(_label(part), share, files, manifests, folders, with_repeats))
    return sources


def _label(part: Any) -> str:
    return redact(", ".join(map(str, part)) if isinstance(part, (list, tuple)) else str(part))


def _search(source: Any, stores: Stores, mirror: Mirror) -> list[Found]:
    def search(name: str) -> Found:
        return Search(name, stores, mirror).found

    names = list(_names(source, stores))
    if len(names) > 1 and any(map(is_url, names)):
        return concurrently(search, names)
    return [search(name) for name in names]


def _names(source: Any, stores: Stores) -> Iterator[str]:
    """Each file, folder or glob of a list or comma list."""
    if isinstance(source, (list, tuple)):
        for item in source:
            yield from _names(item, stores)
        return
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        cause = f"a source is a file, folder, glob or list of them, not {source!r}"
        raise SettingsError(redact(cause))
    # A URL's own commas, as in a signature, do not end it.
    for text in re.split(r"\s*,\s*(?=\w+://)", os.fspath(source)):
        if is_url(text) or "," not in text:
            yield text
        else:
            yield from _split(text, lambda name: bool(matches(name, stores)[0]))


def _split(text: str, exists: Callable[[str], bool]) -> list[str]:
    """Splits at the commas that are not in a name, as that of `mode=a,skip=2/*.csv` is."""
    if os.path.lexists(Path(text).expanduser()):
        return [text]
    pieces = text.split(",")
    plain = [piece.strip() for piece in pieces if piece.strip()]
    if all(map(exists, plain)):
        return plain
    names, start = [], 0
    while start < len(pieces):
        end = start + 1
        for last in range(start + 1, len(pieces)):
            # The name that this comma would be in ends at the next slash.
            path = ",".join([*pieces[start:last], pieces[last].partition("/")[0]]).strip()
            if exists(path):
                end = last + 1
            elif "/" in pieces[last] or len(path.rpartition("/")[2]) > _LONGEST_NAME:
                break
        names.append(",".join(pieces[start:end]).strip())
        start = end
    return [name for name in names if name]


def _say_left_out(results: Sequence[Found]) -> None:
    read = {node.location for found in results for node in found.files}
    for found in results:
        if others := [node.location for node in found.left_out if node.location not in read]:
            more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
            warn(
                f"{found.name}: left out {others[0]}{more}, for not being named like a csv, tsv, "
                "txt, jsonl or parquet shard; a glob can name just the files to read",
                stacklevel=5,
            )
