"""Stop all ranks at the same step, when any of them gets a signal or runs out of time."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

import torch
from torch.distributed.launcher import LaunchConfig

from trainer.compute.signals import STOP_SIGNALS, signals_to_handle
from trainer.compute.world import World
from trainer.io.terminal import log

_OUT_OF_TIME = "experiment.time_limit_minutes"
_SAVE_FAILED = "a failed save"
_REASONS = [*STOP_SIGNALS.values(), _OUT_OF_TIME, _SAVE_FAILED]
# A launcher may pass on a Ctrl-C that the terminal has just delivered.
_ECHO_SECONDS = 1.0
_GRACE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


def warn_of_short_grace(world: World) -> None:
    """Warn if torchrun will kill the ranks 30 seconds after a signal, too soon for a large save."""
    has_deadline = "SIGTERM" in os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if not has_deadline or world.device.type != "cuda":
        return
    can_wait = hasattr(LaunchConfig, "shutdown_timeout")
    if can_wait and _GRACE_VARIABLE in os.environ:
        return
    if world.size == world.ranks_per_node:
        advice = f"`python -m trainer --gpus {world.size} ...` waits for the save."
    elif can_wait:
        advice = f"For a large model, start it with {_GRACE_VARIABLE}=600."
    else:
        advice = "This version cannot wait longer, so signal one of the ranks instead."
    log.warning(
        f"After SIGTERM or Ctrl-C, torchrun leaves 30 seconds to finish the step and save. {advice}"
    )


class StopVote:
    def __init__(self, world: World, time_limit_minutes: float | None) -> None:
        self._world = world
        self._deadline = time.monotonic() + 60 * (time_limit_minutes or float("inf"))
        self._first_heard: dict[str, float] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signals_to_handle():
                    restore.callback(signal.signal, number, signal.signal(number, self._hear))
            yield

    def reason(self, save_failed: bool) -> str | None:
        """Return why to stop now, if any rank has a reason. All ranks must ask together."""
        mine = dict.fromkeys(self._first_heard, True)
        mine |= {_OUT_OF_TIME: time.monotonic() >= self._deadline, _SAVE_FAILED: save_failed}
        votes = self._world.sum(torch.tensor([int(mine.get(name, 0)) for name in _REASONS]))
        return next((name for name, n in zip(_REASONS, votes.tolist(), strict=True) if n), None)

    def _hear(self, number: int, _: FrameType | None) -> None:
        now = time.monotonic()
        first = self._first_heard.setdefault(STOP_SIGNALS[signal.Signals(number)], now)
        if number == signal.SIGINT and now - first > _ECHO_SECONDS:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait for the save.
