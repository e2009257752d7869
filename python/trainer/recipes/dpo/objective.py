"""The Diffusion-DPO loss."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.models.preference_loss import pair_scores
from trainer.models.sd3.family import Networks
from trainer.models.sd3.flow import add_noise, training_levels
from trainer.recipes.dpo.pairs import Pairs


def preference_scores(
    policy: Tensor, reference: Tensor, target: Tensor, beta: float
) -> dict[str, Tensor]:
    """The loss and metrics of each pair, from velocities in the order winner, loser, ..."""
    # ‖p − v‖² − ‖r − v‖², factored: the two errors nearly cancel, and beta magnifies the rest.
    excess = ((policy - reference) * (policy + reference - 2 * target)).flatten(1).mean(1)
    chosen, rejected = (-beta / 2 * excess).view(-1, 2).unbind(1)
    return pair_scores(chosen, rejected) | {"chosen": chosen, "rejected": rejected}


@dataclass(frozen=True)
class Objective:
    networks: Networks
    scheduler: Any
    beta: float
    device: torch.device

    def __call__(self, pairs: Pairs, draws: Draws, purpose: str) -> dict[str, Tensor]:
        """A winner and its loser share their noise, its level and their prompt."""
        clean = pairs.latents.to(self.device).float()
        noise = draws.normal(f"{purpose} noise", *clean.shape[1:])
        levels = training_levels(self.scheduler, draws.normal(f"{purpose} level"))
        noise, sigmas, timesteps = (
            x.to(self.device).repeat_interleave(2, 0) for x in (noise, *levels)
        )
        inputs = (
            add_noise(clean, noise, sigmas),
            timesteps,
            pairs.prompts.for_each_of(2, self.device),
        )
        reference = self.networks.reference(*inputs)
        return preference_scores(self.networks.policy(*inputs), reference, noise - clean, self.beta)
