"""The cache's copies of remote files: which are sound, which are in use, and which may go.

`remote/DIGEST/HOST/PATH` is a copy, and `remote/records/LOCATION/DIGEST.json` says what it held
when it was whole. A process claims each DIGEST that it reads in a lease, until it ends.
"""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from tokenstream import _native
from tokenstream._indexes import indexes, version_in
from tokenstream._manifest import file_sha256
from tokenstream._remote import RemoteNode, digest

#: A download that nobody has added to for this long is given up.
ABANDONED_SECONDS = 3 * 24 * 3600

_leases: dict[Path, _native.Lease] = {}


@dataclass(frozen=True)
class Record:
    location: str
    #: Tells apart the files that the queries of one location choose.
    identity: str
    #: Of the copy, from the folder of all copies.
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
        """Whether this is a later version of `other`, or the same bytes under another signature."""
        is_same_file = self.identity == other.identity or self.sha256 == other.sha256
        return is_same_file and self.stamp[1] > other.stamp[1]


class Copies:
    """This user's copies in one cache. Others cannot read them: any may have needed credentials."""

    def __init__(self, cache_dir: Path) -> None:
        self._cache_dir, self.folder = cache_dir, cache_dir / "remote"
        with suppress(OSError):
            if self.folder.stat().st_uid != os.geteuid():
                self.folder = cache_dir / f"remote-{os.geteuid()}"
        self.unfinished = self.folder / "unfinished"

    def hold(self, digests: Iterable[str]) -> None:
        """Keeps the copies and downloads of these names from removal until the process ends."""
        self._cache_dir.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        with suppress(OSError):
            self.folder.chmod(0o700)
        with self._excluding_removal():
            self._lease().claim(list(map(version_in, digests)))

    def has(self, node: RemoteNode) -> bool:
        """Whether the copy is there, and untouched since it was last found sound."""
        record = Record.read(self._record_path(node.location, node.copy_digest))
        return bool(node.has_version and record and record.stamp == _stamp(node.path))

    def examine(self, node: RemoteNode) -> bool:
        """Reads through a copy that was touched or has no record, and tells whether it is sound."""
        stamp = _stamp(node.path)
        if not (node.has_version and stamp and node.status.size in (None, stamp[0])):
            return False
        record = Record.read(self._record_path(node.location, node.copy_digest))
        found = file_sha256(node.path)
        if (record.sha256 if record else node.status.sha256) not in (None, found):
            return False
        self._record(node, found)
        return True

    def add(self, node: RemoteNode, download: Path, sha256: str) -> None:
        """Makes a whole download the copy."""
        node.path.parent.mkdir(parents=True, exist_ok=True)
        download.rename(node.path)
        self._record(node, sha256)

    def records(self, location: str | None = None) -> list[Record]:
        """The records of one location, or of all."""
        paths = self.folder.glob(f"records/{digest(location) if location else '*'}/*.json")
        return [record for path in paths if (record := Record.read(path))]

    def tidy(self, locations: Iterable[str]) -> None:
        """Removes the unused old versions of these files, and abandoned downloads."""
        old = [record for location in locations for record in replaced(self.records(location))]
        abandoned = []
        with suppress(OSError):
            limit = time.time() - ABANDONED_SECONDS
            abandoned = [path for path in self.unfinished.iterdir() if path.stat().st_mtime < limit]
        if old or abandoned:
            self.remove(old, abandoned)

    def remove(self, records: Iterable[Record], downloads: Iterable[Path]) -> None:
        """Removes those that no process holds, and what was made of them."""
        removed = set()
        with self._excluding_removal():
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
        record = Record(node.location, digest(node.identity), path, sha256, _stamp(node.path))
        write_whole(
            self._record_path(node.location, record.digest), json.dumps(asdict(record)).encode()
        )

    def _record_path(self, location: str, copy_digest: str) -> Path:
        return self.folder / "records" / digest(location) / f"{copy_digest}.json"

    def _unlink(self, path: Path) -> None:
        """Removes a file, and the folders of its copy if that leaves them empty."""
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for folder in path.parents:
                if (
                    folder == self.folder
                    or folder.parent.name == "records"
                    or folder == self.unfinished
                ):
                    break
                folder.rmdir()

    def _lease(self) -> _native.Lease:
        lease = _leases.get(self._cache_dir)
        if not (lease and lease.is_intact()):
            lease = _leases[self._cache_dir] = _native.Lease(self._cache_dir)
        return lease

    @contextmanager
    def _excluding_removal(self) -> Iterator[None]:
        """So that no claim comes between a look at the leases and a removal."""
        from filelock import FileLock

        with ExitStack() as stack:
            # A cache that cannot be written or locked has no leases, and is never tidied.
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(self.folder / "removal.lock"))
            yield


def replaced(records: list[Record]) -> list[Record]:
    """Those of one location's records that another replaces."""
    return [old for old in records if any(new.replaces(old) for new in records)]


def write_whole(path: Path, content: bytes) -> None:
    """Writes a small private file, which others see whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        Path(name).rename(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _stamp(path: Path) -> list[int]:
    """Empty if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
