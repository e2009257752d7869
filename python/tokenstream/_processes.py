"""Finds a process's rank and DataLoader worker, and shares a stream's position with workers."""

import mmap
import os
import struct
import sys
import traceback
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from tokenstream._errors import SettingsError, StateError

# Each launcher's variables for the rank and the world size, the innermost launcher first.
# Unlike SLURM_NTASKS, Slurm's is set by srun alone, and not for a batch script's one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_ACCELERATES_SPLITTERS = ("DataLoaderDispatcher.__iter__", "IterableDatasetShard.__iter__")


# How many states were loaded, an epoch and a place: the stream's, then its workers' last start.
_PLACE = struct.Struct("4Q")
_SIZE = 2 * _PLACE.size


def _process_group() -> tuple[int, int] | None:
    """Return the rank and world size of torch.distributed, if it has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Fill in a missing rank or world size from torch.distributed, or else from the launcher."""
    if world_size is not None and (rank is not None or world_size == 1):
        return rank or 0, world_size
    own_rank, own_size = _process_group() or _launched() or (0, 1)
    if world_size is None:
        return own_rank if rank is None else rank, own_size
    if own_size not in (1, world_size):
        cause = f"world_size is {world_size!r}, but the job has {own_size} processes"
        raise SettingsError(f"{cause}; set rank as well", option="rank")
    return own_rank, world_size


def in_process_group(schedule: dict[str, Any]) -> dict[str, Any]:
    """Return `schedule` with the rank and world size of torch.distributed, if it has started."""
    group = _process_group()
    return {**schedule, "rank": group[0], "world_size": group[1]} if group else schedule


def _launched() -> tuple[int, int] | None:
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank and size:
            if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size)):
                found = f"{names[0]}={rank!r} and {names[1]}={size!r}"
                raise SettingsError(f"{found} name no process of a job; set rank and world_size")
            return int(rank), int(size)
    return None


def refuse_second_split() -> None:
    """Raise if the caller is an Accelerate loader that divides batches among processes.

    Such a loader tells its dataset nothing, so it can only be recognised among the callers.
    """
    if "accelerate" not in sys.modules:
        return
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_qualname in _ACCELERATES_SPLITTERS:
            splitter = frame.f_locals["self"]
            if getattr(splitter, "state", splitter).num_processes > 1:
                raise SettingsError(
                    "accelerator.prepare would split this stream's batches among the ranks again, "
                    "and so lose or repeat rows. Loop over the stream or its DataLoader as it is; "
                    "in transformers' Trainer, return that DataLoader from get_train_dataloader"
                )


@dataclass(frozen=True)
class Turn:
    """A DataLoader worker's share of the steps. Workers alternate, which keeps the order."""

    worker: int
    workers: int
    global_batch: int


@dataclass(frozen=True)
class Cursor:
    """A stream's place among its epochs and, in a DataLoader, among the workers' turns."""

    #: The epoch with which this loop began.
    epoch: int = 0
    position: int = 0
    #: Of the rows that are packed from `position` on, how many are done.
    packed_rows: int = 0
    #: Only in a worker: its turn, and how many steps from `position` on are other workers'.
    turn: Turn | None = None
    skip: int = 0

    @property
    def place(self) -> tuple[int, int]:
        return self.position, self.packed_rows

    @property
    def stride(self) -> int:
        return self.turn.workers if self.turn else 1

    def saved(self) -> dict[str, Any]:
        """Return the fields that a state stores besides the position."""
        counts = {"epoch": self.epoch, "packed_rows": self.packed_rows}
        extra: dict[str, Any] = {name: count for name, count in counts.items() if count}
        return extra | ({"turn": asdict(self.turn), "skip": self.skip} if self.turn else {})

    @classmethod
    def restored(cls, position: int, state: Mapping[str, Any], turn: Turn | None) -> Self:
        """Read a cursor from a state. `turn` is this process's, if it is a worker."""
        epoch, packed_rows, skip = (
            _count(state, name) for name in ("epoch", "packed_rows", "skip")
        )
        if turn is None or "turn" not in state:
            return cls(epoch, position, packed_rows)
        if state["turn"] != asdict(turn):
            raise StateError(
                f"the state is that of the DataLoader worker {state['turn']}, but this one is "
                f"{asdict(turn)}. Resume with the workers, ranks and batch size that saved it; "
                "only state_dict(after=batch) fits any"
            )
        return cls(epoch, position, packed_rows, turn, skip)


def _count(state: Mapping[str, Any], name: str) -> int:
    count = state.get(name, 0)
    if type(count) is not int or not 0 <= count < 2**31:
        raise StateError(f"the state's {name} cannot be {count!r}")
    return count


def current_turn(global_batch: int) -> Turn | None:
    """Return this process's turn if it is a DataLoader worker, or else None."""
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data.get_worker_info() if torch_data else None
    return Turn(worker.id, worker.num_workers, global_batch) if worker else None


class Board:
    """Shared memory that tells persistent DataLoader workers where the next loop begins."""

    def __init__(self, inherited: Any = None, loads: int = 1, owner: int | None = None) -> None:
        self.loads, self._owner = loads, owner or os.getpid()
        self.is_inherited = inherited is not None
        self._map(-1 if inherited is None else inherited.detach())

    def post(self, cursor: Cursor) -> None:
        if self._owner != os.getpid():  # A forked rank must not move its parent's workers.
            self._owner = os.getpid()
            self._map(-1)
        _PLACE.pack_into(self._memory, 0, self.loads, cursor.epoch, *cursor.place)

    def read(self) -> Cursor:
        self.loads, *fields = _PLACE.unpack_from(self._memory)
        return Cursor(*fields)

    def repeats(self, start: Cursor) -> bool:
        """Record where the workers begin a loop, and return whether the last began there too."""
        last, now = (
            _PLACE.unpack_from(self._memory, _PLACE.size),
            (self.loads, start.epoch, *start.place),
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
        """Map a file, or for −1 anonymous memory, which is enough for forked workers."""
        self._descriptor, self._memory = descriptor, mmap.mmap(descriptor, _SIZE)
        if descriptor != -1:
            weakref.finalize(self, os.close, descriptor)
