"""The metric path from uniform codes (t = 0) to data (t = 1).

A noisy code is drawn from q_t(x | x1) = softmax(−β(t) · d(x, x1)), where d is the squared
distance between unit code vectors. No V × V table of distances is ever built.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from fusedloss import NoiseKey, guided_sample, metric_jump
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.config.schema import Positive
from trainer.config.settings import Backend
from trainer.errors import SettingError, UserError
from trainer.io.weights import finite, unpickle
from trainer.models.config_file import read_config

Time = TypeVar("Time", float, NDArray[np.float64])

_LATEST_TRAINING_TIME = 0.999


@dataclass(frozen=True, kw_only=True)
class PathConfig:
    """`scheduler/scheduler_config.json`."""

    alpha: Positive | None = None
    c: Positive = 1.0
    shift: Positive = 1.0
    eps: Positive = 1e-5

    def __post_init__(self) -> None:
        if self.alpha is None:
            raise SettingError("alpha", "is null: a mixture path, and only metric paths work.")


class MetricPath:
    def __init__(self, codebook: Tensor, config: PathConfig) -> None:
        self.config = config
        self.vectors = F.normalize(codebook.float(), dim=1, eps=config.eps)
        # Not always 1: FSQ's grid has a zero vector.
        self._squared_norms = self.vectors.square().sum(1)
        self._alpha: float = config.alpha or 0.0

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> "MetricPath":
        config = read_config(PathConfig, folder / "scheduler_config.json")
        path = folder / "scheduler_model.pth"
        content = unpickle(path, also=[nn.Embedding])
        codebook = content.get("path.emb") if isinstance(content, dict) else None
        if isinstance(codebook, nn.Embedding):
            codebook = getattr(codebook, "weight", None)
        if not isinstance(codebook, Tensor) or codebook.ndim != 2:
            raise UserError(f"{path} has no codebook: expected a [V, D] tensor at 'path.emb'.")
        return cls(finite(codebook.detach(), path, "path.emb").to(device), config)

    def shifted(self, u: Time) -> Time:
        return u / (u + self.config.shift * (1 - u))

    def times(self, steps: int) -> list[float]:
        """Return the times at which a sampler of so many steps predicts."""
        return [self.shifted(step / steps) for step in range(steps)]

    def training_time(self, u: Time) -> Time:
        return self.shifted(_LATEST_TRAINING_TIME * u)

    def beta(self, t: Time) -> Time:
        return self.config.c * (t / (1 - t)) ** self._alpha

    def corrupt(
        self, clean: Tensor, t: NDArray[np.float64], key: NoiseKey, backend: Backend = "auto"
    ) -> Tensor:
        """Draw x_t for a grid [B, F, H, W], at one time per sample, [B], or per frame, [B, F].

        Up to a constant, −β·d(x, x1) is β·[2 e_x1, −1] · [e_x, ‖e_x‖²]: a linear head.
        """
        beta = send(torch.tensor(self.beta(t), dtype=torch.float32), clean.device)
        hidden = F.pad(2 * self.vectors[clean], (0, 1), value=-1.0)
        hidden = hidden * beta.view(len(clean), -1, 1, 1, 1)
        head = torch.cat([self.vectors, self._squared_norms[:, None]], dim=1)
        return guided_sample(hidden.flatten(1, 3), head, key=key, backend=backend).view_as(clean)

    def draw_times(self, draws: Draws, frames: int = 1) -> NDArray[np.float64]:
        """Draw training times, [B, frames]."""
        uniform = [draws.uniform(f"time of frame {frame}") for frame in range(frames)]
        return self.training_time(np.stack(uniform, axis=1))

    def jump(
        self,
        current: Tensor,
        clean: Tensor,
        times: tuple[float, float],
        uniform: Tensor,
        backend: Backend = "auto",
        corrected: bool = False,
    ) -> Tensor:
        """Take one Euler step. `uniform` is [..., 2]: for each code, whether to jump, and where."""
        t, t_next = times
        beta = self.beta(t)
        # dβ/dt, which URSA's code takes as zero at t = 0.
        speed = self._alpha * beta / (t * (1 - t)) if t > 0 else 0.0
        return metric_jump(
            current,
            clean,
            self.vectors,
            uniform,
            beta=beta,
            beta_step=self.beta(t_next) - beta if corrected else speed * (t_next - t),
            corrected=corrected,
            backend=backend,
        )
