"""Upstream's sampler. With one step, it is also how a distilled student is run."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedloss import guided_sample
from trainer.config.settings import Backend
from trainer.draws import Draws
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
    adapter: str | None = None
    backend: Backend = "auto"

    def times(self) -> list[float]:
        return [self.path.shifted(step / self.steps) for step in range(self.steps)]

    @torch.no_grad()
    def sample(self, prompt_ids: Tensor, draws: Draws) -> Tensor:
        """Codes [B, *grid]."""
        device, times = self.path.vectors.device, self.times()
        prompt_ids = prompt_ids.to(device)
        codes = draws.integers("first codes", len(self.path.vectors), *self.grid).to(device)
        # All rates are zero at t = 0, so the first of several steps would change nothing.
        for step in range(1, self.steps - 1):
            clean = self._predict(prompt_ids, codes, step, draws)
            uniform = torch.from_numpy(draws.uniform(f"jump {step}", *self.grid, 2)).float()
            codes = self.path.jump(codes, clean, times[step], times[step + 1], uniform.to(device))
        return self._predict(prompt_ids, codes, self.steps - 1, draws)

    def _predict(self, prompt_ids: Tensor, codes: Tensor, step: int, draws: Draws) -> Tensor:
        guided = self.guidance > 1 and self.times()[step] < self.guidance_until
        negative_ids = self.negative_ids.to(codes.device).expand_as(prompt_ids) if guided else None
        cond, uncond = self.network.branches(codes, prompt_ids, negative_ids, self.adapter)
        clean = self.network.lm_head(
            cond,
            guided_sample,
            key=draws.key(f"prediction {step}"),
            uncond=uncond,
            scale=self.guidance if guided else 1.0,
            backend=self.backend,
        )
        return clean.view_as(codes)
