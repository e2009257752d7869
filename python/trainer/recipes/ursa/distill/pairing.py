"""A student's first updates, which teach it to take its choices from its input noise.

A denoiser has learnt to ignore pure noise. A student that starts as one draws each code for
itself, so the parts of its video disagree, and the bridge is slow to mend that. Here the target
turns each noise into a sample without any further chance, and the student learns that map.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fusedloss import cross_entropy, guided_sample
from trainer.compute.tensors import send
from trainer.config.settings import Backend, ScheduleParameters
from trainer.engine.engine import MicroBatch
from trainer.engine.learner import Learner
from trainer.engine.optimizers import cosine_rate, share_of_peak
from trainer.models.ursa.config import Grid
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.sampler import starting_with
from trainer.recipes.ursa.distill.networks import Role
from trainer.recipes.ursa.distill.settings import WARMUP_SHARE, DistillSettings

# A multiple of every `student_steps`, so that the flow passes through each of a student's times.
FLOW_STEPS = 8
_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True, kw_only=True)
class Pairing:
    target: Role
    student: Role
    learner: Learner
    path: MetricPath
    grid: Grid
    student_steps: int
    backend: Backend

    def learn(self, batch: MicroBatch, prompt_ids: Tensor, given: Tensor | None) -> Tensor:
        """Backpropagate a micro-batch's loss at each of the student's steps. Return its samples."""
        noise = batch.draws.integers("start", len(self.path.vectors), *self.grid)
        *way, end = flow(self.target, self.path, prompt_ids, send(noise, prompt_ids.device), given)
        starts = way[:: FLOW_STEPS // self.student_steps]
        for start in starts:
            hidden = self.student(start, prompt_ids, None).cond
            loss = self.student.head(
                hidden, cross_entropy, end.flatten(1), ignore_index=None, backend=self.backend
            )
            self.learner.backward(loss / len(starts), is_last=batch.is_last and start is starts[-1])
            self.student.meter.record("loss", loss)
        key = batch.draws.key("generation")
        with torch.no_grad():
            codes = self.student.head(hidden, guided_sample, key=key, backend=self.backend)
        return codes.view_as(end)


@torch.no_grad()
def flow(
    network: Role, path: MetricPath, prompt_ids: Tensor, noise: Tensor, given: Tensor | None
) -> list[Tensor]:
    """Denoise without chance. Return the grid at each of `FLOW_STEPS` times, and then the sample.

    The code nearest to y = s · e(clean code) + Gaussian noise lies nearly on the metric path, at a
    time that grows with the signal s. So y can follow DDIM, dy/ds = the expected e(clean code),
    with a network that is shown only those nearest codes.
    """
    vectors = path.vectors
    # About the length of a Gaussian vector.
    radius = math.sqrt(vectors.shape[1] - 0.5)
    signals = [_signal(path.beta(time), radius) for time in path.times(FLOW_STEPS)]
    points, grids = radius * vectors[noise.flatten(1)], [starting_with(given, noise)]

    def add(codes: Tensor) -> None:
        grids.append(starting_with(given, codes.view_as(noise)))

    slopes, lengths = list[Tensor](), np.diff(signals).tolist()
    for step, length in enumerate(lengths):
        slopes.append(network.head(network(grids[-1], prompt_ids, None).cond, _expected, vectors))
        points += length * slopes[-1]
        if step:  # Adams and Bashforth's second order, which keeps variety that Euler's step loses.
            points += length**2 / (2 * lengths[step - 1]) * (slopes[-1] - slopes[-2])
        add(_likeliest(points, vectors))
    add(network.head(network(grids[-1], prompt_ids, None).cond, _likeliest))
    return grids


def _signal(beta: float, radius: float) -> float:
    """Return the s at which y's direction is as concentrated as the path: s · ‖y‖ = 2β."""
    return math.sqrt((math.hypot(radius**2, 4 * beta) - radius**2) / 2)


def _expected(hidden: Tensor, weight: Tensor, vectors: Tensor) -> Tensor:
    """Return the mean of the codes' vectors under a head's prediction."""
    means = [logits.float().softmax(-1) @ vectors for logits in _logits(hidden, weight)]
    return torch.cat(means, dim=1)


def _likeliest(hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([logits.argmax(-1) for logits in _logits(hidden, weight)], dim=1)


def _logits(hidden: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """Yield the logits of states [B, N, width], for some of the N places at a time."""
    places = max(1, _LOGITS_AT_ONCE // (len(hidden) * len(weight)))
    return (F.linear(some, weight.to(some.dtype)) for some in hidden.split(places, dim=1))


def rate_multiple(settings: DistillSettings, completed: int) -> float:
    """Return the rate's multiplier. Pairing has its own cosine, and `lr_scheduler` follows it."""
    steps = settings.distill.pairing_steps
    if completed < steps:
        peak = settings.distill.pairing_lr / settings.optimizer_student.params.lr
        own = ScheduleParameters(lr_max=peak, warmup_steps=round(WARMUP_SHARE * steps))
        return cosine_rate(own, completed, steps)
    remaining = settings.training.max_train_steps - steps
    return share_of_peak(settings.lr_scheduler, completed - steps, remaining)
