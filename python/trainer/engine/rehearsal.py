"""Rehearse a miniature of a run, so that faults show before its first long stage."""

import gc
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import torch

from trainer.compute.world import World
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.recipe import Stopped
from trainer.errors import UserError
from trainer.io.files import draft_of, remove
from trainer.io.terminal import log, muted
from trainer.runs.folder import RunFolder

_COLLECTIVE_SECONDS = 180
_IN_SCRATCH = {
    "experiment.checkpoint_dir": "checkpoints",
    "experiment.save_every": 0,
    "experiment.resume_iter": 0,
    "experiment.tensorboard": False,
    "experiment.wandb_project": None,
}


def rehearse(
    miniature: Settings,
    disk: int,
    *,
    world: World,
    folder: RunFolder,
    train: Callable[[Settings], object],
) -> None:
    """Check the ranks' connection and the free disk space, then train `miniature` and delete it."""
    log.info("Rehearsing every stage at full size, so that a fault shows now and not in hours.")
    scratch = world.on_leader(lambda: _scratch(folder))
    try:
        world.on_leader(lambda: _check_room(scratch.parent, disk))
        _check_collective(world)
        with muted(but_for="Stage ") as survived:
            train(schema.changed(miniature, _IN_SCRATCH | {"experiment.output_dir": str(scratch)}))
        # A real run survives a failed preview, but should not start with one that is bound to fail.
        if failure := world.on_leader(lambda: next(iter(survived), None)):
            raise UserError(
                f"A preview failed: {failure}\nLower training.memory_budget_gib if memory ran "
                "out, or do without previews, with experiment.sample_every=0."
            )
    except Stopped as stopped:
        raise Stopped(f"{stopped} in the rehearsal") from None
    except Exception:
        log.warning("The rehearsal failed, so the run has not begun.")
        raise
    finally:
        if world.is_leader:
            remove(scratch)
    _reset_compiler_and_memory(world.device)
    log.info("The rehearsal passed.")


def remove_leftovers(folder: RunFolder) -> None:
    """Remove the files of a rehearsal that was killed."""
    remove(_scratch(folder))


def _scratch(folder: RunFolder) -> Path:
    """Return the rehearsal's temporary folder, on the disk that will hold the checkpoints."""
    place = folder.checkpoints if folder.checkpoints.is_symlink() else folder.path
    return draft_of(place / "rehearsal")


def _check_room(place: Path, needed: int) -> None:
    if (free := shutil.disk_usage(place).free) < needed:
        raise UserError(
            f"The run needs up to {needed / 1e9:,.1f} GB, but the disk of {place} has "
            f"{free / 1e9:,.1f} GB free. Make room, lower experiment.keep_last, or put the "
            "checkpoints on another disk with experiment.checkpoint_dir."
        )


def _check_collective(world: World) -> None:
    """Test an all-reduce on the devices. It runs on a thread, since NCCL often hangs on faults."""
    total: Future[float] = Future()

    def reduce() -> None:
        try:
            if world.device.type == "cuda":  # A new thread starts on GPU 0.
                torch.cuda.set_device(world.device)
            total.set_result(world.sum(torch.ones(2**20).to(world.device)).min().item())
        except RuntimeError as error:
            total.set_exception(error)

    if world.size == 1:
        return
    threading.Thread(target=reduce, daemon=True).start()
    try:
        if total.result(_COLLECTIVE_SECONDS) == world.size:
            return
        cause = "their sum is wrong"
    except TimeoutError:
        cause = f"there was no answer in {_COLLECTIVE_SECONDS} seconds"
    except RuntimeError as error:
        cause = str(error).strip()
    raise UserError(
        f"Rank {world.rank} cannot exchange tensors with the others on {world.device}: {cause}\n"
        "NCCL_DEBUG=INFO shows why. The usual remedies are a larger /dev/shm in a container, "
        "NCCL_P2P_DISABLE=1 within a node, and NCCL_SOCKET_IFNAME=INTERFACE between nodes."
    )


def _reset_compiler_and_memory(device: torch.device) -> None:
    # The run then compiles the same graphs as without a rehearsal, from the cache on disk.
    torch.compiler.reset()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)
