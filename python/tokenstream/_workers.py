"""What a stream shares with a DataLoader's workers, which iterate over copies of it."""

import mmap
import os
import struct
import sys
import weakref
from typing import Any

from tokenstream._cursor import Cursor, Turn

# How many states were loaded, an epoch and a position: the stream's, then its workers' last start.
_PLACE = struct.Struct("3Q")
_SIZE = 2 * _PLACE.size


def current_turn(global_batch: int) -> Turn | None:
    """This process's turn, if it is a DataLoader's worker."""
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data.get_worker_info() if torch_data else None
    return Turn(worker.id, worker.num_workers, global_batch) if worker else None


class Board:
    """Shared memory, through which workers that outlive a loop learn where the next begins."""

    def __init__(self, inherited: Any = None, loads: int = 1, owner: int | None = None) -> None:
        self.loads, self._owner = loads, owner or os.getpid()
        self.is_inherited = inherited is not None
        self._map(-1 if inherited is None else inherited.detach())

    def post(self, cursor: Cursor) -> None:
        if self._owner != os.getpid():  # A forked rank must not move its parent's workers.
            self._owner = os.getpid()
            self._map(-1)
        _PLACE.pack_into(self._memory, 0, self.loads, cursor.epoch, cursor.position)

    def read(self) -> Cursor:
        self.loads, epoch, position = _PLACE.unpack_from(self._memory)
        return Cursor(epoch, position)

    def repeats(self, start: Cursor) -> bool:
        """Records where workers begin a loop, and tells whether the last began there too."""
        last, now = (
            _PLACE.unpack_from(self._memory, _PLACE.size),
            (self.loads, start.epoch, start.position),
        )
        _PLACE.pack_into(self._memory, _PLACE.size, *now)
        return last == now

    def __reduce__(self) -> tuple[Any, ...]:
        import tempfile
        from multiprocessing import context, reduction

        if context.get_spawning_popen() is None:
            return Board, ()
        if self._descriptor == -1:  # Only spawned workers are worth an open file.
            with tempfile.TemporaryFile(buffering=0) as file:
                file.write(self._memory)
                self._map(os.dup(file.fileno()))
        return Board, (reduction.DupFd(self._descriptor), self.loads, self._owner)

    def _map(self, descriptor: int) -> None:
        """−1 maps no file, which is enough for forked workers."""
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, _SIZE)
        if descriptor != -1:
            weakref.finalize(self, os.close, descriptor)
