"""A student's first updates, which teach it to take its choices from its input noise.

A denoiser has learnt to ignore pure noise. A student that starts as one draws each code for
itself, so the parts of its video disagree, and the bridge is slow to mend that. Here a whole batch
of noises gets one prompt, and each of the prompt's samples in the pool is learnt from the noise
that explains it best. Different noises thus come to stand for different videos.

For image-to-video, each noise begins with the first frame of one of those samples, and competes
only for the samples that begin with that frame.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedloss import cross_entropy, guided_sample
from trainer.compute.tensors import send
from trainer.config.settings import ScheduleParameters
from trainer.engine.engine import Engine, MicroBatch
from trainer.engine.learner import Learner
from trainer.engine.optimizers import cosine_rate, share_of_peak
from trainer.models.ursa.sampler import Sampler, starting_with
from trainer.recipes.ursa.distill.networks import Role
from trainer.recipes.ursa.distill.noise_levels import trained_step
from trainer.recipes.ursa.distill.pool import PoolByPrompt
from trainer.recipes.ursa.distill.settings import WARMUP_SHARE, DiMOSettings, DistillSettings

# The loss holds a hidden state for each code of each grid.
_MOST_CODES = 2**18


class Pairing:
    def __init__(
        self,
        engine: Engine,
        pool: PoolByPrompt,
        student: Role,
        learner: Learner,
        sampler: Sampler,
        dimo: DiMOSettings,
    ) -> None:
        self._engine, self._pool, self._device = engine, pool, engine.world.device
        self._student, self._learner, self._sampler = student, learner, sampler
        self._pull, self._image_to_video = dimo.pairing_pull, dimo.image_to_video

    def update(self, step: int, batch_size: int) -> Tensor:
        """Run one pairing update, and return the student's samples for this rank's slots."""
        engine, everyone = self._engine, self._engine.global_draws(step, batch_size)
        batches, slots = engine.micro_batches(step, batch_size), len(everyone.samples)
        prompt, grids = self._pool.draw(everyone, most_grids(slots, math.prod(self._sampler.grid)))
        prompt_ids = send(prompt.expand(batch_size, -1).contiguous(), self._device)
        grids = send(grids.view(-1, *self._sampler.grid), self._device)
        trained = trained_step(everyone, self._sampler.steps)
        starts = [self._start(batch, grids, trained) for batch in batches]

        def run(start: Tensor) -> Tensor:
            hidden = self._student(start, prompt_ids, None).cond
            assert hidden is not None
            return hidden

        # With accumulation, holding every micro-batch's graph would defeat its purpose.
        with torch.set_grad_enabled(len(batches) == 1):
            outputs = [run(start) for start in starts]
        samples = [self._sample(*pair) for pair in zip(outputs, batches, strict=True)]
        costs = None if trained else self._cost_matrix(outputs, grids)
        for batch, start, hidden in zip(batches, starts, outputs, strict=True):
            hidden = hidden if len(batches) == 1 else run(start)
            if costs is None:
                loss = self._cross_entropy(hidden, _grid_of_each(batch, grids))
            else:
                loss = self._paired_loss(hidden, grids, costs, batch.slots)
            self._learner.backward(loss, is_last=batch.is_last)
            engine.meter.record("loss", loss)
        self._learner.step(step)
        return torch.cat(samples)

    def _start(self, batch: MicroBatch, grids: Tensor, trained: int) -> Tensor:
        """Return the student's input: noise, or for a later step a noisy grid n in slot n."""
        sampler, draws = self._sampler, batch.draws
        clean = _grid_of_each(batch, grids)
        if trained:
            times = np.full(len(clean), sampler.times()[trained])
            start = sampler.path.corrupt(clean, times, draws.key("pairing noise"), sampler.backend)
        else:
            noise = draws.integers("start", len(sampler.path.vectors), *sampler.grid)
            start = send(noise, self._device)
        return starting_with(clean[:, :1] if self._image_to_video else None, start)

    @torch.no_grad()
    def _cost_matrix(self, outputs: list[Tensor], grids: Tensor) -> Tensor:
        """Return each grid's cross-entropy under each of the step's noises, [noises, grids]."""

        def under(hidden: Tensor) -> Tensor:
            copies = (grid.expand(len(hidden), *grid.shape) for grid in grids)
            per_code = (self._cross_entropy(hidden, same, reduction="none") for same in copies)
            return torch.stack([values.mean(1) for values in per_code], dim=1)

        costs = self._engine.world.concatenate(torch.cat([under(hidden) for hidden in outputs]))
        if not self._image_to_video:
            return costs
        frames = grids[:, 0].flatten(1)
        given = frames[torch.arange(len(costs), device=self._device) % len(grids)]
        return costs.where((given[:, None] == frames).all(-1), torch.inf)

    def _paired_loss(self, hidden: Tensor, grids: Tensor, costs: Tensor, slots: slice) -> Tensor:
        partners = costs.argmin(0) - slots.start
        rows = partners.clamp(0, len(hidden) - 1)
        # The engine averages ranks and rounds, of which only one has each partner.
        weights = (rows == partners)[:, None] * (len(costs) / len(hidden))
        loss = self._cross_entropy(hidden[rows], grids, token_weight=weights)
        if not self._pull:
            return loss
        return loss + self._pull * self._cross_entropy(hidden, grids[costs[slots].argmin(1)])

    def _cross_entropy(self, hidden: Tensor, grids: Tensor, **options: Any) -> Tensor:
        options |= {"ignore_index": None, "backend": self._sampler.backend}
        return self._student.head(hidden, cross_entropy, grids.flatten(1), **options)

    @torch.no_grad()
    def _sample(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        key, backend = batch.draws.key("generation"), self._sampler.backend
        codes = self._student.head(hidden, guided_sample, key=key, backend=backend)
        return codes.view(-1, *self._sampler.grid)


def _grid_of_each(batch: MicroBatch, grids: Tensor) -> Tensor:
    return torch.stack([grids[slot % len(grids)] for slot in batch.draws.samples])


def most_grids(noises: int, codes: int) -> int:
    """Return how many of a prompt's samples an update takes, if the pool has them."""
    return max(1, min(noises, _MOST_CODES // codes))


def rate_multiple(settings: DistillSettings, completed: int) -> float:
    """Return the rate's multiplier. Pairing has its own cosine, and `lr_scheduler` follows it."""
    steps = settings.distill.pairing_steps
    if completed < steps:
        peak = settings.distill.pairing_lr / settings.optimizer_student.params.lr
        own = ScheduleParameters(lr_max=peak, warmup_steps=round(WARMUP_SHARE * steps))
        return cosine_rate(own, completed, steps)
    remaining = settings.training.max_train_steps - steps
    return share_of_peak(settings.lr_scheduler, completed - steps, remaining)
