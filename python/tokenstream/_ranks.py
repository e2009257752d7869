"""Which of a job's processes this is, and whether a framework is splitting its batches again."""

import os
import sys
import traceback
from typing import Any

from tokenstream._errors import SettingsError

# Each launcher's variables for the rank and the world size, the innermost launcher first.
# Unlike SLURM_NTASKS, Slurm's is set by srun alone, and not for a batch script's one process.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_ACCELERATES_SPLITTERS = ("DataLoaderDispatcher.__iter__", "IterableDatasetShard.__iter__")


def _process_group() -> tuple[int, int] | None:
    """The rank and world size of torch.distributed, if it has been started."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Takes those that are not given from torch.distributed, or else from the launcher."""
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
    """`schedule` with the rank and world size of torch.distributed, if that has been started."""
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
    """Refuses to be read by a loader of Accelerate's that divides batches among processes.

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
