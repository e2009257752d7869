"""Manages the cache folder: indexes, copies of remote files, and their removal.

`indexes/` is written by the engine's `cache.rs`. `remote/DIGEST/HOST/PATH` is a copy, and
`remote/records/LOCATION/DIGEST.json` holds its checksum. A process claims each DIGEST that it reads
in a lease, which protects it from removal until the process ends.
"""

import json
import os
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Literal, Self, TypeAlias

from tokenstream import _native
from tokenstream._checks import PathLike
from tokenstream._errors import FileError, SettingsError
from tokenstream._manifest import file_sha256
from tokenstream._messages import is_url
from tokenstream._remote import RemoteNode, digest

_VERSION = re.compile("[0-9a-f]{16}")
_MARK = re.compile(r"[0-9a-f]{16}\.[0-9a-f]{16}")

#: A download that nobody has added to for this long is given up.
ABANDONED_SECONDS = 3 * 24 * 3600

_leases: dict[Path, _native.Lease] = {}

State: TypeAlias = Literal["in use", "current", "outdated"]
#: The mark in a recipe's copy, which names the files that it was made from.
SOURCES = ".sources"


@dataclass(frozen=True)
class Index:
    """The cached files that were built from one version of one source file."""

    version: int
    #: The marks come last, so that a removal that is cut short can be finished.
    files: list[Path]
    #: None if its mark does not say, or is someone else's.
    source: Path | None

    def is_outdated(self) -> bool:
        """Return whether the source file has gone or changed since it was indexed."""
        return has_changed([self.source] if self.source else [], self.files[-1])

    def remove(self) -> None:
        with suppress(OSError):  # In a shared cache, the files may be someone else's.
            for path in self.files:
                path.unlink(missing_ok=True)
            self.files[0].parent.rmdir()


def has_changed(sources: list[Path], mark: Path) -> bool:
    """Return whether the sources are unknown, gone, or changed since `mark` was written."""
    try:
        return not sources or max(path.stat().st_ctime for path in sources) > mark.stat().st_mtime
    except OSError:
        return True


def sources_in(mark: Path) -> list[Path]:
    """Return the source paths in a mark file, which separates them with null characters."""
    with suppress(OSError):
        return [Path(os.fsdecode(name)) for name in mark.read_bytes().split(b"\0") if name]
    return []


def version_in(name: str) -> int:
    """Return the number under which a lease claims this file or folder name, or 0 if none."""
    found = _VERSION.match(name)
    return int(found[0], 16) if found else 0


def indexes(cache_dir: Path) -> Iterator[Index]:
    for folder in sorted(cache_dir.glob("indexes/*/*/")):
        paths = sorted(folder.glob("*"))
        for version, group in groupby(paths, lambda path: version_in(path.name)):
            if version:
                files = sorted(group, key=lambda path: bool(_MARK.fullmatch(path.name)))
                sources = sources_in(files[-1]) if _MARK.fullmatch(files[-1].name) else []
                yield Index(version, files, sources[0] if sources else None)


@dataclass(frozen=True)
class Record:
    """The size and checksum that a remote file's copy had when it was complete."""

    location: str
    #: Tells apart the files that the queries of one location choose.
    identity: str
    #: The copy's path, relative to the folder of all copies.
    path: str
    sha256: str
    #: The copy's size, modification time and change time. While they hold, it is not read again.
    stamp: list[int]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    @property
    def digest(self) -> str:
        return self.path.partition("/")[0]

    def replaces(self, other: Self) -> bool:
        """Return whether this is a later download of the same file, or of the same bytes."""
        is_same_file = self.identity == other.identity or self.sha256 == other.sha256
        return is_same_file and self.stamp[1] > other.stamp[1]


class Copies:
    """This user's copies of remote files. They are private, as any may have needed credentials."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir, self.folder = cache_dir, cache_dir / "remote"
        with suppress(OSError):
            if self.folder.stat().st_uid != os.geteuid():
                self.folder = cache_dir / f"remote-{os.geteuid()}"
        self.unfinished = self.folder / "unfinished"
        # No claim may come between a look at the leases and a removal.
        self._removal_lock = self.folder / "removal.lock"

    def hold(self, digests: Iterable[str]) -> None:
        """Protect these copies and downloads from removal until the process ends."""
        self._cache_dir.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        with suppress(OSError):
            self.folder.chmod(0o700)
        with locked(self._removal_lock):
            self._lease().claim(list(map(version_in, digests)))

    def has(self, node: RemoteNode) -> bool:
        """Return whether the copy exists and is unchanged since it was last verified."""
        record = Record.read(self._record_path(node.location, node.copy_digest))
        return bool(node.has_version and record and record.stamp == change_stamp(node.path))

    def examine(self, node: RemoteNode) -> bool:
        """Verify the checksum of a copy that was touched or has no record; return if it is good."""
        stamp = change_stamp(node.path)
        if not (node.has_version and stamp and node.status.size in (None, stamp[0])):
            return False
        record = Record.read(self._record_path(node.location, node.copy_digest))
        found = file_sha256(node.path)
        if (record.sha256 if record else node.status.sha256) not in (None, found):
            return False
        self._record(node, found)
        return True

    def add(self, node: RemoteNode, download: Path, sha256: str) -> None:
        """Move a finished download into place, and record it."""
        node.path.parent.mkdir(parents=True, exist_ok=True)
        download.rename(node.path)
        self._record(node, sha256)

    def records(self, location: str | None = None) -> list[Record]:
        """Return the records of one location, or of all."""
        paths = self.folder.glob(f"records/{digest(location) if location else '*'}/*.json")
        return [record for path in paths if (record := Record.read(path))]

    def tidy(self, locations: Iterable[str]) -> None:
        """Remove unused old versions of these files, and abandoned downloads."""
        old = [record for location in locations for record in replaced(self.records(location))]
        abandoned = []
        with suppress(OSError):
            limit = time.time() - ABANDONED_SECONDS
            abandoned = [path for path in self.unfinished.iterdir() if path.stat().st_mtime < limit]
        if old or abandoned:
            self.remove(old, abandoned)

    def remove(self, records: Iterable[Record], downloads: Iterable[Path]) -> None:
        """Remove the copies and downloads that no process holds, with their indexes."""
        removed = set()
        with locked(self._removal_lock):
            if (claimed := self._lease().claimed_by_anyone()) is None:
                return
            for path in downloads:
                if version_in(path.name) not in claimed:
                    self._unlink(path)
            for record in records:
                if version_in(record.digest) not in claimed:
                    removed.add((self.folder / record.path).resolve())
                    self._unlink(self.folder / record.path)
                    self._unlink(self._record_path(record.location, record.digest))
        for index in indexes(self._cache_dir) if removed else ():
            if index.source in removed and index.version not in claimed:
                index.remove()

    def _record(self, node: RemoteNode, sha256: str) -> None:
        path = str(node.path.relative_to(self.folder))
        record = Record(node.location, digest(node.identity), path, sha256, change_stamp(node.path))
        write_whole(
            self._record_path(node.location, record.digest), json.dumps(asdict(record)).encode()
        )

    def _record_path(self, location: str, copy_digest: str) -> Path:
        return self.folder / "records" / digest(location) / f"{copy_digest}.json"

    def _unlink(self, path: Path) -> None:
        """Remove a file, and the folders of its copy if that leaves them empty."""
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for folder in path.parents:
                if folder in (self.folder, self.unfinished) or folder.parent.name == "records":
                    break
                folder.rmdir()

    def _lease(self) -> _native.Lease:
        lease = _leases.get(self._cache_dir)
        if not (lease and lease.is_intact()):
            lease = _leases[self._cache_dir] = _native.Lease(self._cache_dir)
        return lease


def replaced(records: list[Record]) -> list[Record]:
    """Return those of one location's records that a later one replaces."""
    return [old for old in records if any(new.replaces(old) for new in records)]


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold a lock file for the block. Yield False if another process has it and `wait` is off."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=wait))
            is_ours = True
        except (OSError, NotImplementedError) as error:
            # Some cluster file systems have no locks, and work goes on without them.
            is_ours = not isinstance(error, Timeout)
        yield is_ours


def write_whole(path: Path, content: bytes) -> None:
    """Write a small private file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(name).rename(path)
    finally:
        Path(name).unlink(missing_ok=True)


def change_stamp(path: Path) -> list[int]:
    """Return a file's size, modification time and change time, or `[]` if it is missing."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True)
class Item:
    #: The file or URL that it was made from, or else its own place.
    source: str
    kind: str
    state: State
    bytes: int
    remove: Callable[[], object] = field(repr=False)


def cache_folder(given: PathLike | None) -> Path:
    if is_url(given):
        raise SettingsError("cache_dir must be a folder on this machine, not a URL")
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tokenstream"
    return Path(given or os.environ.get("TOKENSTREAM_CACHE") or home).expanduser().absolute()


def contents(cache_dir: Path) -> list[Item]:
    """List everything that streams and recipes have put in a cache, the largest first."""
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
            remove = partial(copies.remove, [record], [])
            size = _size([copies.folder / record.path])
            items.append(Item(record.location, "download", found, size, remove))
    for path in copies.unfinished.glob("*.part"):
        found, remove = state(version_in(path.name), True), partial(copies.remove, [], [path])
        items.append(Item(str(path), "unfinished", found, _size([path]), remove))

    recorded = {record.digest for records in by_location.values() for record in records}
    unrecorded = [path for path in copies.folder.glob("*/") if path.name not in recorded]
    for folder in [*unrecorded, *cache_dir.glob("ursa/*/")]:
        if version := version_in(folder.name):
            sources = sources_in(folder / SOURCES)
            is_old = folder.parent != copies.folder and has_changed(sources, folder / SOURCES)
            found = "in use" if folder.resolve() in read_from else state(version, is_old)
            source = str(sources[0].parent if sources else folder)
            remove = partial(shutil.rmtree, folder, ignore_errors=True)
            items.append(Item(source, "copy", found, _size(folder.rglob("*")), remove))
    return sorted(items, key=lambda item: -item.bytes)


def prune(cache_dir: Path, states: set[State]) -> None:
    """Remove the items that are in one of `states`."""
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
