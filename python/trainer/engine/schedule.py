"""The learning rate as a function of the step, so a resume has nothing to restore."""

import math

from trainer.config.settings import ScheduleParameters

_WARMUP_START = 0.001


def cosine_rate(
    schedule: ScheduleParameters, completed: int, run_length: int, *, from_zero: bool = False
) -> float:
    """A linear warm-up, then half a cosine down to `lr_min`, where it stays.

    The warm-up is URSA's, whose first update has a rate above zero, or `from_zero` transformers'.
    """
    if completed < schedule.warmup_steps:
        if from_zero:
            return schedule.lr_max * completed / schedule.warmup_steps
        warmth = (completed + 1) / schedule.warmup_steps
        return schedule.lr_max * (warmth + _WARMUP_START * (1 - warmth))
    span = (schedule.max_steps or run_length) - schedule.warmup_steps
    decayed = min(1.0, (completed - schedule.warmup_steps) / max(1, span))
    height = (1 + math.cos(math.pi * decayed)) / 2
    return schedule.lr_min + (schedule.lr_max - schedule.lr_min) * height
