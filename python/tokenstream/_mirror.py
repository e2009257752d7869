"""Copies of remote files in the cache, made once however many processes ask for them.

A copy gets its name only when it is whole, and is never changed or removed afterwards.
"""

import os
import shutil
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from tokenstream._errors import DataChangedError, Error, FileError
from tokenstream._nodes import Node
from tokenstream._remote import RemoteNode, look_up, reaching

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Mirror:
    folder: Path
    threads: int
    progress: Callable[[int, int], object]

    def fetch(self, nodes: Iterable[Node]) -> None:
        """Returns once each remote one is at its `path`."""
        wanted = [node for node in nodes if isinstance(node, RemoteNode)]
        look_up(wanted)
        remote = {node.path: node for node in wanted}
        if unversioned := [node for node in remote.values() if not node.status.version]:
            warnings.warn(
                f"{unversioned[0].location} has no ETag or date, so a change of the same size "
                f"goes unnoticed; to fetch it again, remove {unversioned[0].path}",
                stacklevel=5,
            )
        try:
            if missing := [node for path, node in remote.items() if not path.is_file()]:
                (self.folder / "unfinished").mkdir(parents=True, exist_ok=True)
                _Downloads(self, missing).run()
        except Error:
            raise
        except (OSError, ValueError) as error:
            message = f"cannot write the cache at {self.folder}: {error}; choose another cache_dir"
            raise FileError(message, option="cache_dir") from None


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
        # Each file is first tried in passing, which is how ranks come to share them out.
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
        """Takes over if the process that is downloading it dies."""
        while not self._try(node):
            self._stopped.wait(_POLL_SECONDS)

    def _try(self, node: RemoteNode) -> bool:
        """Whether the copy is there now. If not, another process is making it."""
        from filelock import FileLock, Timeout

        self._report(node, self._held(node))
        if node.path.is_file():
            return True
        try:
            with FileLock(self._part(node).with_suffix(".lock"), timeout=0):
                if not node.path.is_file():
                    self._download(node)
        except Timeout:
            return False
        return True

    def _download(self, node: RemoteNode) -> None:
        part, size = self._part(node), node.status.size
        with part.open("ab") as file:
            with reaching(node.location):
                node.store.download(node, file, lambda: self._report(node, file.tell()))
            file.flush()
            os.fsync(file.fileno())
        length = part.stat().st_size
        if node.current_status() != node.status:
            part.unlink()
            raise DataChangedError(f"{node.location} changed while it was being downloaded")
        if size not in (None, length):
            part.unlink()
            raise FileError(f"{node.location}: the server did not send its {size:,} bytes")
        node.path.parent.mkdir(parents=True, exist_ok=True)
        part.rename(node.path)

    def _report(self, node: RemoteNode, length: int) -> None:
        if self._stopped.is_set():
            raise CancelledError
        self._done[node] = length

    def _part(self, node: RemoteNode) -> Path:
        return self._mirror.folder / "unfinished" / f"{node.digest}.part"

    def _held(self, node: RemoteNode) -> int:
        for path in (self._part(node), node.path):
            try:
                return path.stat().st_size
            except FileNotFoundError:
                continue
        return 0
