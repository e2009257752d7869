"""Optimisers and learning-rate schedules, from their settings."""

import dataclasses
import math
from typing import Any

from torch import nn, optim

from trainer.config.settings import OptimizerSettings, ScheduleParameters, ScheduleSettings

_WARMUP_START = 0.001


def make_optimizers(
    settings: OptimizerSettings, network: Any, parameters: list[nn.Parameter], fused: bool
) -> list[optim.Optimizer]:
    """Build the optimisers that between them hold each parameter once."""
    options = {k: v for k, v in dataclasses.asdict(settings.params).items() if v is not None}

    def without(*names: str) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name not in names}

    match settings.target:
        case "torch.optim.AdamW":
            return [optim.AdamW(parameters, fused=fused, **options)]
        case "torch.optim.Adam":
            return [optim.Adam(parameters, fused=fused, **options)]
        case "torch.optim.SGD":  # Sharded tensors have no fused SGD.
            return [optim.SGD(parameters, fused=False, **options)]

    # Muon is for the layers' matrices. Scaled like this, it takes the same rate as AdamW.
    matrices = {p for block in network.blocks() for p in block.parameters() if p.ndim == 2}
    optimizers: list[optim.Optimizer] = []
    if inner := [p for p in parameters if p in matrices]:
        muon_options = without("betas", "eps")
        optimizers.append(optim.Muon(inner, adjust_lr_fn="match_rms_adamw", **muon_options))
    if rest := [p for p in parameters if p not in matrices]:
        optimizers.append(optim.AdamW(rest, fused=fused, **without("momentum")))
    return optimizers


def share_of_peak(
    schedule: ScheduleSettings, completed: int, run_length: int, *, from_zero: bool = False
) -> float:
    """Return the rate over its peak. URSA's warm-up starts above zero, and transformers' at it."""
    warmup = schedule.params.warmup(run_length)
    if completed < warmup and from_zero:
        return completed / warmup
    if completed >= warmup and schedule.is_constant:
        return 1.0
    return cosine_rate(schedule.params, completed, run_length) / schedule.params.peak


def cosine_rate(params: ScheduleParameters, completed: int, run_length: int) -> float:
    """Return the rate after a linear warm-up and half a cosine down to the floor."""
    warmup = params.warmup(run_length)
    if completed < warmup:
        warmth = (completed + 1) / warmup
        return params.peak * (warmth + _WARMUP_START * (1 - warmth))
    span = (params.max_steps or run_length) - warmup
    decayed = min(1.0, (completed - warmup) / max(1, span))
    height = (1 + math.cos(math.pi * decayed)) / 2
    return params.floor + (params.peak - params.floor) * height
