"""Start a command's ranks for `--gpus N`, and set up each one's environment."""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import psutil

from trainer.compute.signals import signals_to_handle
from trainer.errors import UserError
from trainer.io.terminal import log

_ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"}


def prefer_expandable_segments() -> None:
    """Turn on the GPU allocator's expandable segments, unless the user has configured it.

    A run plans to fill 90% of a GPU, and fixed segments can waste more than the rest.
    Call this before torch is imported.
    """
    if not _ALLOCATOR_VARIABLES & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def launched_ranks() -> int | None:
    """Return the number of ranks, if a launcher started this process."""
    return int(os.environ.get("WORLD_SIZE") or 0) or None


def let_the_first_rank_speak() -> None:
    """Delay the other ranks before they print an error that every rank may have.

    If the first rank has it too, the launcher ends this one meanwhile, and it is printed once.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK") != "0":
        time.sleep(5)


def take_gpus(arguments: Sequence[str]) -> tuple[int | None, list[str]]:
    """Split `--gpus N` from the other arguments, wherever it stands."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--gpus", nargs="?", const="")
    given, others = parser.parse_known_args(arguments)
    if given.gpus is None:
        return None, list(arguments)
    if not (given.gpus.isdecimal() and int(given.gpus)):
        raise UserError(f"--gpus takes a number of GPUs, such as 8, not {given.gpus!r}.")
    return int(given.gpus), others


def start_ranks(arguments: Sequence[str], count: int) -> NoReturn:
    """Run `python -m trainer ARGUMENTS` on `count` ranks of this machine, and exit when they have.

    torchrun kills its ranks 30 seconds after a signal, and torch 2.11 cannot be told to wait
    longer. So it is left only SIGQUIT, and the other signals go to the ranks with no deadline.
    """
    import torch
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))
    # A rank that fails says why itself.
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    status = 0

    def pass_on(number: int, _: FrameType | None) -> None:
        nonlocal status
        status = 128 + number
        if not (ranks := psutil.Process().children()):
            sys.exit(status)
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    for number in signals_to_handle():
        signal.signal(number, pass_on)
    options = ["--standalone", "--local-addr=127.0.0.1", "--signals-to-handle=SIGQUIT"]
    literal = [word.replace("$", "$$") for word in arguments]  # torchrun fills in templates.
    try:
        run.run(run.parse_args([*options, f"--nproc-per-node={count}", "-m", "trainer", *literal]))
    except SignalException as quit_signal:
        status = 128 + quit_signal.sigval
    except ChildFailedError as failed:
        # After one rank's failure, the launcher ends the others with a signal.
        worst = max(failure.exitcode for failure in failed.failures.values())
        status = worst if worst > 0 else 128 - worst
        if signal.SIGKILL in (-failure.exitcode for failure in failed.failures.values()):
            log.warning("A rank was killed. The system does that when host memory runs out.")
        elif worst < 0:
            log.warning(f"A rank was ended by {signal.Signals(-worst).name}.")
    sys.exit(status)
