"""Where on the path each sample is compared with the teacher, and which passes that takes."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trainer.compute.draws import Draws
from trainer.models.ursa.path import MetricPath
from trainer.recipes.ursa.distill.settings import DiMOSettings


def draw_times(
    dimo: DiMOSettings, path: MetricPath, draws: Draws, purpose: str
) -> NDArray[np.float64]:
    """Draw a time per sample. The curriculum favours clean inputs at first, and ends uniform."""
    power = 2 - _ramp(draws.step, dimo.t_curriculum_steps)
    return path.training_time(1 - (1 - draws.uniform(purpose)) ** power)


def trained_step(draws: Draws, steps: int) -> int:
    """Draw which student step an update trains: the same on all ranks, which share passes."""
    return int(replace(draws, samples=range(1)).uniform("trained step")[0] * steps)


@dataclass(frozen=True)
class Passes:
    """The terms and backbone passes that some samples need on their noisy codes."""

    kd: bool
    kd_uncond: bool
    teacher_cond: bool
    teacher_uncond: bool
    student_uncond: bool


@dataclass(frozen=True)
class NoiseLevels:
    """The time and guidance of each sample of the global batch, known to every rank."""

    times: NDArray[np.float64]
    scales: NDArray[np.float64]
    # Whether the KL terms apply. Near pure noise they would fight the generator.
    anchored: NDArray[np.bool_]

    @classmethod
    def draw(cls, dimo: DiMOSettings, path: MetricPath, draws: Draws) -> "NoiseLevels":
        times = draw_times(dimo, path, draws, "student time")
        probability = dimo.teacher_cfg_prob * _ramp(draws.step, dimo.teacher_cfg_warmup_steps)
        guided = draws.chance("guidance", probability) & (times < dimo.teacher_cfg_trunc)
        return cls(times, np.where(guided, dimo.teacher_scale, 1.0), times >= dimo.kd_min_t)

    def passes(self, dimo: DiMOSettings, slots: list[int]) -> Passes:
        guided, anchored = self.scales[slots] != 1, self.anchored[slots]
        bridge = dimo.bridge_weight > 0
        kd = dimo.lambda_kd > 0 and bool(anchored.any())
        kd_guided = kd and bool((guided & anchored).any())
        kd_uncond = dimo.uncond_weight > 0 and bool(anchored.any())
        return Passes(
            kd=kd,
            kd_uncond=kd_uncond,
            teacher_cond=bridge or kd,
            teacher_uncond=kd_uncond or kd_guided or (bridge and bool(guided.any())),
            student_uncond=kd_uncond or (kd_guided and dimo.student_mode == "guided"),
        )


def _ramp(step: int, length: int) -> float:
    return min(1.0, step / length) if length else 1.0
