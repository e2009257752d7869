"""Downloads remote files into the cache, once however many processes ask for them.

A download is renamed into place when it is complete, and each version of a file has its own path.
"""

import importlib
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path

from tokenstream import _checks as check
from tokenstream._cache import Copies, cache_folder
from tokenstream._checks import PathLike, Progress
from tokenstream._errors import DataChangedError, Error, FileError, MissingFileError
from tokenstream._manifest import file_sha256
from tokenstream._messages import is_url, redact
from tokenstream._nodes import LocalNode, Node
from tokenstream._remote import RemoteNode, Store, look_up, reaching

#: For each scheme, the module that it needs and the extra that installs it.
_DRIVERS = {
    "hf": ("huggingface_hub", None),
    "s3": ("s3fs", "s3"),
    "gs": ("gcsfs", "gs"),
    "https": ("aiohttp", "http"),
    "http": ("aiohttp", "http"),
}
_POLL_SECONDS = 0.1


class Mirror:
    """Finds remote files in their stores, and keeps copies of them in the cache."""

    def __init__(self, cache_dir: Path, threads: int, progress: Progress) -> None:
        self.copies, self.threads, self.progress = Copies(cache_dir), threads, progress
        self.folder = self.copies.folder
        self._stores: dict[str, Store] = {}
        self._lock = threading.Lock()

    def root_of(self, url: str) -> tuple[RemoteNode, list[str]]:
        """Return the node at which a search for `url` starts, and the names below it."""
        scheme = url.partition("://")[0]
        with self._lock:
            if scheme not in self._stores:
                self._stores[scheme] = _open_store(scheme, self.folder, redact(url))
            return self._stores[scheme].root_of(url)

    def node(self, location: str) -> Node:
        """Return the node of a path or URL, taking no part of it for a glob."""
        if not is_url(location):
            return LocalNode(str(Path(location).expanduser().absolute()))
        node, parts = self.root_of(location)
        for part in parts:
            node = node.child(part)
        return node

    def fetch(self, nodes: Iterable[Node]) -> None:
        """Download each remote node to its `path`, where it stays while this process runs."""
        wanted = [node for node in nodes if isinstance(node, RemoteNode)]
        if not wanted:
            return
        look_up(wanted)
        remote = {node.path: node for node in wanted}.values()
        with self.writing():
            self.copies.hold({name for node in remote for name in (node.digest, node.copy_digest)})
            if missing := [node for node in remote if not self.copies.has(node)]:
                self.copies.unfinished.mkdir(exist_ok=True)
                _Downloads(self, missing).run()
            self.copies.tidy({node.location for node in remote})

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Report the block's failures as failures to write the cache."""
        try:
            yield
        except Error:
            raise
        except (OSError, ValueError) as error:
            message = f"cannot write the cache at {self.folder}: {error}; choose another cache_dir"
            raise FileError(message, option="cache_dir") from None


def fetch(
    location: PathLike, *, cache_dir: PathLike | None = None, progress: Progress | None = None
) -> Path:
    """Return a local path for a file: its own, or for a URL an up-to-date copy in the cache."""
    if not is_url(location):
        return Path(location)
    mirror = Mirror(cache_folder(cache_dir), 1, check.progress(progress))
    node, shown = mirror.node(str(location)), redact(str(location))
    if node.kind is None:
        raise MissingFileError(f"{shown}: no such file", path=shown)
    if node.kind != "file":
        raise FileError(f"{shown} is a folder; name a file")
    mirror.fetch([node])
    return node.path


def _open_store(scheme: str, folder: Path, shown: str) -> Store:
    if scheme not in _DRIVERS:
        known = ", ".join(f"{name}://" for name in _DRIVERS)
        raise MissingFileError(f"{shown}: only {known} can be read; download or mount it")
    module, extra = _DRIVERS[scheme]
    try:
        importlib.import_module(module)
    except ImportError:
        wanted = f"'tokenstream-trainer[{extra}]'" if extra else module
        raise FileError(f"{shown} needs {module}: pip install {wanted}") from None
    with reaching(shown):
        if extra == "http":
            from tokenstream._web import WebStore

            return WebStore(scheme, folder)
        if scheme == "hf":
            from tokenstream._hub import HubStore

            return HubStore(scheme, folder)
        return Store(scheme, folder)


class _Downloads:
    def __init__(self, mirror: Mirror, nodes: list[RemoteNode]) -> None:
        self._mirror, self._nodes = mirror, nodes
        self._stopped = threading.Event()
        # Measured first, so that what other ranks write meanwhile is not counted twice.
        free = shutil.disk_usage(mirror.folder).free
        self._done = {node: self._held(node) for node in nodes}
        self._total = sum(node.status.size or 0 for node in nodes)
        if (needed := self._total - sum(self._done.values())) > free:
            raise OSError(f"{needed:,} bytes must be downloaded, and {free:,} are free")

    def run(self) -> None:
        # First download the files that no other rank has locked, then wait for the rest.
        self._on_threads(self._try)
        self._on_threads(self._await)

    def _on_threads(self, work: Callable[[RemoteNode], object]) -> None:
        queue = iter(self._nodes)

        def drain() -> None:
            for node in queue:
                work(node)

        with ThreadPoolExecutor(self._mirror.threads) as pool:
            running = {pool.submit(drain) for _ in range(self._mirror.threads)}
            try:
                while running:
                    ended, running = wait(running, _POLL_SECONDS, FIRST_EXCEPTION)
                    for thread in ended:
                        thread.result()
                    done = sum(self._done.values())
                    self._mirror.progress(done, max(done, self._total))
            except BaseException:
                self._stopped.set()
                raise

    def _await(self, node: RemoteNode) -> None:
        """Wait for another process's download, and take over if that process dies."""
        while not self._try(node):
            self._stopped.wait(_POLL_SECONDS)

    def _try(self, node: RemoteNode) -> bool:
        """Download a file and return True, or return False if another process has locked it."""
        from filelock import FileLock, Timeout

        self._report(node, self._held(node))
        copies = self._mirror.copies
        if copies.has(node):
            return True
        try:
            with FileLock(self._part(node).with_suffix(".lock"), timeout=0):
                if not (copies.has(node) or copies.examine(node)):
                    self._download(node)
        except Timeout:
            return False
        return True

    def _download(self, node: RemoteNode) -> None:
        part, copies = self._part(node), self._mirror.copies
        with open(part, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            with reaching(node.location):
                node.store.download(node, file, lambda: self._report(node, file.tell()))
            file.flush()
            os.fsync(file.fileno())
        sha256 = file_sha256(part)
        if fault := _fault_of(node, part.stat().st_size, sha256):
            part.unlink()
            raise fault
        if not node.has_version:
            node.take_version_from(sha256)
            copies.hold([node.copy_digest])
        if copies.has(node):  # The same content as before, whose indexes are then still good.
            part.unlink()
        else:
            copies.add(node, part, sha256)

    def _report(self, node: RemoteNode, length: int) -> None:
        if self._stopped.is_set():
            raise CancelledError
        self._done[node] = length

    def _part(self, node: RemoteNode) -> Path:
        return self._mirror.copies.unfinished / f"{node.digest}.part"

    def _held(self, node: RemoteNode) -> int:
        for path in (self._part(node), node.path):
            try:
                return path.stat().st_size
            except FileNotFoundError:
                continue
        return 0


def _fault_of(node: RemoteNode, length: int, sha256: str) -> Error | None:
    """Return the error for a download with this length and checksum, or None if it is good."""
    if node.store.has_changed(node):
        return DataChangedError(f"{node.location} changed while it was being downloaded")
    if node.status.size not in (None, length):
        return FileError(f"{node.location}: the server did not send its {node.status.size:,} bytes")
    if node.status.sha256 not in (None, sha256):
        return FileError(f"{node.location}: the download does not match the store's checksum")
    return None
