"""URSA's sampler, and the one for students that were distilled to a few steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fusedloss import guided_sample
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.config.settings import Backend
from trainer.models.ursa.config import Grid
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import URSA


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
    temperature: float = 1.0
    adapter: str | None = None
    backend: Backend = "auto"

    def times(self) -> list[float]:
        return list(self.student_times or self.path.times(self.steps))

    def guidance_at(self, step: int) -> float:
        return max(1.0, self.guidance) if self.times()[step] < self.guidance_until else 1.0

    @torch.no_grad()
    def sample(self, prompt_ids: Tensor, draws: Draws, given: Tensor | None = None) -> Tensor:
        """Codes [B, *grid], starting from the `given` first K frames, [B or 1, K, H, W].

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

    @torch.no_grad()
    def advance(
        self,
        prompt_ids: Tensor,
        codes: Tensor,
        step: int,
        draws: Draws,
        given: Tensor | None = None,
    ) -> Tensor:
        """From the codes at this step's time to those at the next one's.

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
        return self.path.jump(
            codes, clean, (now, following), send(uniform, clean.device), self.backend
        )

    def _working_steps(self) -> range:
        """All rates are zero at t = 0, so the first of several jumps would change nothing."""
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
    """`codes`, with `given` in place of their first frames."""
    if given is None:
        return codes
    first = given.to(codes).expand(len(codes), -1, -1, -1)
    return torch.cat([first, codes[:, given.shape[1] :]], dim=1)
