"""Resolves a source, as the user wrote it, to a list of local files without repeats."""

import gzip
import math
import numbers
import os
import re
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tokenstream._checks import PathLike, Progress
from tokenstream._errors import FileError, SettingsError
from tokenstream._manifest import Manifest
from tokenstream._messages import is_url, redact, warn
from tokenstream._mirror import Mirror
from tokenstream._names import unpacked
from tokenstream._nodes import Node
from tokenstream._remote import concurrently
from tokenstream._search import Found, Search, matches

SourceLike: TypeAlias = PathLike | Sequence[PathLike] | Mapping[Any, float]

_WEIGHT_UNITS = 2**32
_LONGEST_NAME = 255

_CHUNK_BYTES = 1 << 20


@dataclass
class Source:
    """The files of a source, or of one part of a mixture."""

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
    progress: Progress = lambda done, total: None,
) -> list[Source]:
    """Find and download the files. Return one `Source`, or one for each part of a mixture."""
    parts = list(source.items()) if isinstance(source, Mapping) else [(source, 1.0)]
    for part, weight in parts:
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            cause = f"must be a positive number, not {weight!r}"
            raise SettingsError(f"the weight of {_label(part)} {cause}")
    mirror = Mirror(cache_dir, threads, progress)
    try:
        searches = [_search(part, mirror) for part, _ in parts]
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


def _search(source: Any, mirror: Mirror) -> list[Found]:
    def search(name: str) -> Found:
        return Search(name, mirror).found

    names = list(_names(source, mirror))
    if len(names) > 1 and any(map(is_url, names)):
        return concurrently(search, names)
    return [search(name) for name in names]


def _names(source: Any, mirror: Mirror) -> Iterator[str]:
    """Yield each file, folder or glob of a list or comma list."""
    if isinstance(source, (list, tuple)):
        for item in source:
            yield from _names(item, mirror)
        return
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        cause = f"a source is a file, folder, glob or list of them, not {source!r}"
        raise SettingsError(redact(cause))
    # A URL's own commas, as in a signature, do not end it.
    for text in re.split(r"\s*,\s*(?=\w+://)", os.fspath(source)):
        if is_url(text) or "," not in text:
            yield text
        else:
            yield from _split(text, lambda name: bool(matches(name, mirror)[0]))


def _split(text: str, exists: Callable[[str], bool]) -> list[str]:
    """Split a comma list, except at commas in existing names such as `mode=a,skip=2/*.csv`."""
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


def without_repeats(searches: Sequence[Found]) -> list[Node]:
    """Return a source's files, less the links and copies that one folder or glob finds twice."""
    everything = [node for found in searches for node in found.files]
    originals = _originals(everything)
    files, dropped, doubled = [], [], []
    first_seen: dict[Hashable, tuple[str, Node]] = {}
    for found in searches:
        here: dict[Hashable, Node] = {}
        for node in found.files:
            identity = originals.get(node.location, node).identity
            if (earlier := here.setdefault(identity, node)) is not node:
                dropped.append((node, earlier))
                continue
            name, earlier = first_seen.setdefault(identity, (found.name, node))
            if name != found.name:
                doubled.append((node, name, found.name))
            files.append(node)
    if dropped:
        node, earlier = dropped[0]
        warn(
            f"left out {node.location}, which repeats {earlier.location}{_and_more(dropped)}; "
            "to read both, list both",
            stacklevel=5,
        )
    if doubled:
        node, *names = doubled[0]
        cause = f"{node.location} is read twice, through {' and '.join(names)}"
        warn(cause + _and_more(doubled), stacklevel=5)
    return files


def _originals(nodes: Sequence[Node]) -> dict[str, Node]:
    """Map each compressed copy, such as `a.csv.gz` beside `a.csv`, to its original."""
    namesakes: dict[str, Node] = {}
    originals = {}
    for node in nodes:
        first = namesakes.setdefault(unpacked(node.location), node)
        if first.location != node.location and _have_same_content(first, node):
            originals[node.location] = first
    return originals


def _have_same_content(first: Node, second: Node) -> bool:
    """Compare two files' unpacked bytes in full, since one may be a truncated copy."""
    import zstandard

    def unpack(node: Node) -> Any:
        packing = node.name.removeprefix(unpacked(node.name)).lower()
        opener = gzip.open if "gz" in packing else zstandard.open if "zst" in packing else open
        return opener(node.path, "rb")

    try:
        with unpack(first) as one, unpack(second) as other:
            while (chunk := one.read(_CHUNK_BYTES)) == other.read(_CHUNK_BYTES):
                if not chunk:
                    return True
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        return False  # The reader will say what is wrong with it.
    warn(f"{first.location} and {second.location} differ, so both are read", stacklevel=5)
    return False


def _and_more(cases: Sequence[object]) -> str:
    return f" (and {len(cases) - 1:,} more like it)" if len(cases) > 1 else ""
