"""The learning rate as a function of the step, so a resume has nothing to restore."""

import math

from trainer.config.settings import ScheduleParameters, ScheduleSettings

_WARMUP_START = 0.001


def share_of_peak(
    schedule: ScheduleSettings, completed: int, run_length: int, *, from_zero: bool = False
) -> float:
    """The warm-up is URSA's, whose first rate is above zero, or `from_zero` transformers'."""
    warmup = schedule.params.warmup(run_length)
    if completed < warmup and from_zero:
        return completed / warmup
    if completed >= warmup and schedule.is_constant:
        return 1.0
    return cosine_rate(schedule.params, completed, run_length) / schedule.params.peak


def cosine_rate(params: ScheduleParameters, completed: int, run_length: int) -> float:
    """A linear warm-up, then half a cosine down to the floor, where it stays."""
    warmup = params.warmup(run_length)
    if completed < warmup:
        warmth = (completed + 1) / warmup
        return params.peak * (warmth + _WARMUP_START * (1 - warmth))
    span = (params.max_steps or run_length) - warmup
    decayed = min(1.0, (completed - warmup) / max(1, span))
    height = (1 + math.cos(math.pi * decayed)) / 2
    return params.floor + (params.peak - params.floor) * height
