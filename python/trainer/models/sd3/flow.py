"""Rectified flow: noising a latent, predicting its velocity under guidance, and sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.models.library import LibraryNetwork


@dataclass(frozen=True)
class Prompts:
    """Embeddings [branches, B, L, D] and [branches, B, Dp]. A second branch is the negative."""

    tokens: Tensor
    pooled: Tensor

    def for_each_of(self, copies: int, device: torch.device) -> "Prompts":
        parts = (self.tokens, self.pooled)
        return Prompts(*(part.to(device).float().repeat_interleave(copies, 1) for part in parts))


# From noisy latents, timesteps and prompts to velocities.
Predictor = Callable[[Tensor, Tensor, Prompts], Tensor]


def training_levels(scheduler: Any, normal: Tensor) -> tuple[Tensor, Tensor]:
    """Sigmas and timesteps from the scheduler's whole table, at logit-normal positions."""
    length = len(scheduler.timesteps)
    positions = (length * normal.sigmoid()).long().clamp(max=length - 1)
    return scheduler.sigmas[positions], scheduler.timesteps[positions]


def add_noise(clean: Tensor, noise: Tensor, sigmas: Tensor) -> Tensor:
    sigmas = sigmas.view(-1, 1, 1, 1)
    return (1 - sigmas) * clean + sigmas * noise


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


def predict(
    network: LibraryNetwork, scale: float, noisy: Tensor, timesteps: Tensor, prompts: Prompts
) -> Tensor:
    """Both branches share one pass, so sharded weights are gathered once. They mix in fp32."""
    branches = len(prompts.tokens)
    velocities = network(
        lambda transformer: transformer(
            hidden_states=noisy.repeat(branches, 1, 1, 1),
            timestep=timesteps.repeat(branches),
            encoder_hidden_states=prompts.tokens.flatten(0, 1),
            pooled_projections=prompts.pooled.flatten(0, 1),
        ).sample.to(torch.float32, copy=True)  # FSDP's hook would be lost on a view.
    )
    if branches == 1:
        return velocities
    positive, negative = velocities.chunk(2)
    return guide(positive, negative, scale)


@torch.no_grad()
def denoise(
    predictor: Predictor, scheduler: Any, steps: int, noise: Tensor, prompts: Prompts
) -> Tensor:
    scheduler.set_timesteps(steps, noise.device)
    latents = noise
    for timestep in scheduler.timesteps:
        velocities = predictor(latents, timestep.expand(len(latents)), prompts)
        latents = scheduler.step(velocities, timestep, latents).prev_sample
    return latents
