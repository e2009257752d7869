"""URSA's own objective: corrupt a grid along the metric path, and predict every clean code."""

import numpy as np
from torch import Tensor

from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.config.settings import Backend
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import URSA


def corrupted(
    path: MetricPath, codes: Tensor, draws: Draws, time_per_frame: bool, backend: Backend
) -> Tensor:
    """Grids [B, F, H, W] at random training times."""
    frames = range(codes.shape[1] if time_per_frame else 1)
    uniform = np.stack([draws.uniform(f"time of frame {frame}") for frame in frames], axis=1)
    return path.corrupt(codes, path.training_time(uniform), draws.key("noise"), backend)


def denoising_loss(
    network: URSA,
    prompt_ids: Tensor,
    noisy: Tensor,
    clean: Tensor,
    adapter: str | None,
    backend: Backend,
) -> Tensor:
    hidden = network.model(prompt_ids, noisy, adapter)
    return network.lm_head(
        hidden, cross_entropy, clean.flatten(1), ignore_index=None, backend=backend
    )
