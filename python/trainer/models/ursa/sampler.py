"""URSA's sampler, and the one for students that were distilled to a few steps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fusedloss import guided_sample
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.compute.world import World
from trainer.config.settings import Backend
from trainer.data.held_out import in_rounds
from trainer.io.terminal import WorkLeft, progress_bar
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import Grid
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.settings import SamplingRecord
from trainer.models.ursa.transformer import URSA

# The first of a teacher's steps does nothing, and the last only predicts.
FEWEST_STEPS_WITH_A_JUMP = 3


@dataclass(frozen=True, kw_only=True)
class Sampler:
    network: URSA
    path: MetricPath
    grid: Grid
    steps: int
    guidance: float
    # [1, P]
    negative_ids: Tensor
    # From this time on, steps are unguided.
    guidance_until: float = 0.9
    # A student's times. Between them, its prediction is corrupted afresh in place of a jump.
    student_times: tuple[float, ...] | None = None
    # See `fusedloss.metric_jump`. URSA's own sampler does without.
    corrected_jumps: bool = False
    temperature: float = 1.0
    adapter: str | None = None
    backend: Backend = "auto"

    @classmethod
    def of(
        cls,
        checkpoint: URSACheckpoint,
        network: URSA,
        record: SamplingRecord,
        adapter: str | None = None,
        backend: Backend = "auto",
    ) -> Self:
        """Build the sampler that a record describes."""
        return cls(
            network=network,
            path=checkpoint.path,
            grid=checkpoint.decoder.config.grid(record.num_frames, record.height, record.width),
            steps=record.num_inference_steps,
            student_times=tuple(record.times) if record.times else None,
            guidance=record.guidance_scale,
            guidance_until=record.guidance_trunc,
            negative_ids=checkpoint.tokenizer.encode(
                [record.negative_prompt], record.max_prompt_length
            ),
            adapter=adapter,
            backend=backend,
        )

    def times(self) -> list[float]:
        return list(self.student_times or self.path.times(self.steps))

    def guidance_at(self, step: int) -> float:
        return max(1.0, self.guidance) if self.times()[step] < self.guidance_until else 1.0

    @torch.no_grad()
    def sample(self, prompt_ids: Tensor, draws: Draws, given: Tensor | None = None) -> Tensor:
        """Draw codes [B, *grid], starting from the `given` first K frames, [B or 1, K, H, W].

        These replace the starting noise, and the last step redraws them like any other frame.
        """
        device = self.path.vectors.device
        prompt_ids = prompt_ids.to(device)
        codes = draws.integers("first codes", len(self.path.vectors), *self.grid).to(device)
        codes = starting_with(given, codes)
        *earlier, last = self._working_steps()
        for step in earlier:
            codes = self.advance(prompt_ids, codes, step, draws, given)
        return self._predict(prompt_ids, codes, last, draws)

    def in_batches(
        self, prompt_ids: Tensor, draws: Draws, batch_size: int, given: Tensor | None = None
    ) -> Iterator[Tensor]:
        """Yield one grid of codes per prompt, the same whatever the batch size."""
        for start in range(0, len(prompt_ids), batch_size):
            rows = slice(start, start + batch_size)
            part = replace(draws, samples=draws.samples[rows])
            yield from self.sample(prompt_ids[rows], part, None if given is None else given[rows])

    def on_ranks(
        self,
        prompt_ids: Tensor,
        draws: Draws,
        batch_size: int,
        world: World,
        title: str,
        given: Tensor | None = None,
        work_left: WorkLeft | None = None,
    ) -> Iterator[Tensor]:
        """Share `draws.samples` among the ranks, and yield each round's grids on all of them."""

        def sample(mine: range) -> Tensor:
            rows = slice(mine.start, mine.stop)
            frames = None if given is None else given[rows]
            return self.sample(prompt_ids[rows], replace(draws, samples=mine), frames).cpu()

        with progress_bar(title, draws.samples.stop, draws.samples.start, work_left) as advance:
            for grids in map(torch.cat, in_rounds(draws.samples, batch_size, world, sample)):
                advance(count=len(grids))
                yield grids

    @torch.no_grad()
    def advance(
        self,
        prompt_ids: Tensor,
        codes: Tensor,
        step: int,
        draws: Draws,
        given: Tensor | None = None,
    ) -> Tensor:
        """Take the codes from this step's time to the next step's.

        A student is shown the `given` frames again, since fresh noise would wipe them out. Jumps
        need no such help: a code that equals its prediction stays.
        """
        clean = self._predict(prompt_ids, codes, step, draws)
        now, following = self.times()[step : step + 2]
        if self.student_times:
            key = draws.key(f"noise after step {step}")
            noisy = self.path.corrupt(clean, np.full(len(clean), following), key, self.backend)
            return starting_with(given, noisy)
        uniform = torch.from_numpy(draws.uniform(f"jump {step}", *self.grid, 2)).float()
        uniform = send(uniform, clean.device)
        return self.path.jump(
            codes, clean, (now, following), uniform, self.backend, self.corrected_jumps
        )

    def _working_steps(self) -> range:
        """Return the steps to run. The first of several jumps is skipped: its rates are zero."""
        return range(int(self.steps > 1 and not self.student_times), self.steps)

    def _predict(self, prompt_ids: Tensor, codes: Tensor, step: int, draws: Draws) -> Tensor:
        scale = self.guidance_at(step)
        negative_ids = send(self.negative_ids, codes.device).expand_as(prompt_ids)
        cond, uncond = self.network.branches(
            codes, prompt_ids, negative_ids if scale > 1 else None, self.adapter
        )
        clean = self.network.lm_head(
            cond,
            guided_sample,
            key=draws.key(f"prediction {step}"),
            uncond=uncond,
            scale=scale,
            temperature=self.temperature,
            backend=self.backend,
        )
        return clean.view_as(codes)


def starting_with(given: Tensor | None, codes: Tensor) -> Tensor:
    """Return `codes` with `given` in place of their first frames."""
    if given is None:
        return codes
    first = given.to(codes).expand(len(codes), -1, -1, -1)
    return torch.cat([first, codes[:, given.shape[1] :]], dim=1)
