"""`tokenstream cache`: lists what a cache holds, and removes what nobody needs."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from tokenstream import _native
from tokenstream._copies import Copies, Record, replaced
from tokenstream._errors import FileError
from tokenstream._indexes import indexes, version_in

State: TypeAlias = Literal["in use", "current", "outdated"]


@dataclass(frozen=True)
class Item:
    #: The file or URL that it was made from, or else its own place.
    source: str
    kind: str
    state: State
    bytes: int
    remove: Callable[[], object] = field(repr=False)


def contents(cache_dir: Path) -> list[Item]:
    """Everything that streams and recipes have put in a cache, the largest first."""
    if not cache_dir.is_dir():
        return []
    claimed = _native.Lease(cache_dir).claimed_by_anyone()
    items: list[Item] = []

    def state(version: int, is_outdated: bool) -> State:
        if claimed is None or version in claimed:
            return "in use"
        return "outdated" if is_outdated else "current"

    read_from: set[Path] = set()
    for index in indexes(cache_dir):
        found = state(index.version, index.is_outdated())
        source = str(index.source or index.files[0].parent)
        items.append(Item(source, "index", found, _size(index.files), index.remove))
        if found == "in use" and index.source:
            read_from.update(index.source.parents)

    copies, by_location = Copies(cache_dir), defaultdict[str, list[Record]](list)
    for record in copies.records():
        by_location[record.location].append(record)
    for records in by_location.values():
        old = replaced(records)
        for record in records:
            found = state(version_in(record.digest), record in old)
            remove, size = (
                partial(copies.remove, [record], []),
                _size([copies.folder / record.path]),
            )
            items.append(Item(record.location, "download", found, size, remove))
    for path in copies.unfinished.glob("*.part"):
        found, remove = state(version_in(path.name), True), partial(copies.remove, [], [path])
        items.append(Item(str(path), "unfinished", found, _size([path]), remove))

    recorded = {record.digest for records in by_location.values() for record in records}
    unrecorded = [path for path in copies.folder.glob("*/") if path.name not in recorded]
    for folder in [*unrecorded, *cache_dir.glob("ursa/*/")]:
        if version := version_in(folder.name):
            found = "in use" if folder.resolve() in read_from else state(version, False)
            remove = partial(shutil.rmtree, folder, ignore_errors=True)
            items.append(Item(str(folder), "copy", found, _size(folder.rglob("*")), remove))
    return sorted(items, key=lambda item: -item.bytes)


def prune(cache_dir: Path, states: set[State]) -> None:
    """Removes the items that are in one of `states`."""
    if cache_dir.is_dir() and _native.Lease(cache_dir).claimed_by_anyone() is None:
        cause = "it cannot be written or locked, so there is no telling what is in use"
        raise FileError(f"cannot prune the cache at {cache_dir}: {cause}")
    # With the indexes gone, removing a download has fewer to search for its own.
    for item in sorted(contents(cache_dir), key=lambda item: item.kind != "index"):
        if item.state in states:
            item.remove()


def _size(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(OSError):  # A running job may have renamed it meanwhile.
            total += path.stat().st_size if path.is_file() else 0
    return total
