"""Noticing that a DataLoader's workers, which iterate over copies, repeat an earlier pass."""

import mmap
import os
import struct
import weakref
from typing import Any

_START = struct.Struct("2Q")


class LastStart:
    """Where workers last began, in memory that they share with the stream's own process."""

    def __init__(self, inherited: Any = None, loads: int = 1) -> None:
        self._loads = loads
        self._map(-1 if inherited is None else inherited.detach())

    def forget(self) -> None:
        """Workers that are made from now on may begin anywhere."""
        self._loads += 1

    def repeats(self, position: int) -> bool:
        """Records a start, and tells whether it is the same as the last."""
        last = _START.unpack_from(self._memory)
        _START.pack_into(self._memory, 0, self._loads, position)
        return last == (self._loads, position)

    def __reduce__(self) -> tuple[Any, ...]:
        import tempfile
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return LastStart, ()
        if self._descriptor == -1:  # Only spawned workers are worth an open file.
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(self._memory)
                self._map(os.dup(file.fileno()))
        return LastStart, (reduction.DupFd(self._descriptor), self._loads)

    def _map(self, descriptor: int) -> None:
        """−1 maps no file, which is enough for forked workers."""
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, _START.size)
        if descriptor != -1:
            weakref.finalize(self, os.close, descriptor)
