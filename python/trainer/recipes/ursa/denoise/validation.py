"""The loss on held-out rows, under the same noise every time."""

import math
import zlib
from functools import partial
from typing import NamedTuple

import torch

from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.compute.world import World
from trainer.data.held_out import HeldOutRows
from trainer.models.pretrained import digest
from trainer.models.ursa.denoising import corrupted, denoising_loss
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.denoise.data import GridData, Rows
from trainer.recipes.ursa.denoise.settings import DenoiseSettings


class HeldOutLoss(NamedTuple):
    loss: float
    rows: int
    # The same for two losses only if they are of the same rows, corrupted alike.
    basis: str


class Validation:
    def __init__(
        self, settings: DenoiseSettings, data: GridData, path: MetricPath, world: World
    ) -> None:
        self._settings, self._data, self._path, self._device = settings, data, path, world.device
        self._rows = HeldOutRows(data.held_out(world), world)

    def __call__(self, network: URSA, adapter: str | None = None) -> HeldOutLoss:
        read = partial(self._data.read, rows=slice(0, 1))
        scores = self._rows.scores(read, partial(self._score, network, adapter))
        losses, checksums = zip(*scores, strict=True)
        basis = digest([checksums, self._settings.denoise.time_per_frame])
        return HeldOutLoss(math.fsum(losses) / len(losses), len(losses), basis)

    @torch.no_grad()
    def _score(
        self, network: URSA, adapter: str | None, row: Rows, position: int
    ) -> tuple[float, int]:
        """Its loss and checksum. Its noise follows from its position, on any world size."""
        training, per_frame = self._settings.training, self._settings.denoise.time_per_frame
        prompt_ids = self._data.whole_prompts(row)
        checksum = zlib.crc32(prompt_ids.numpy().tobytes() + row.codes.numpy().tobytes())
        prompt_ids, codes = send(prompt_ids, self._device), send(row.codes, self._device)
        draws = Draws(training.seed, 0, range(position, position + 1), "validation ")
        noisy = corrupted(self._path, codes, draws, per_frame, training.loss_backend)
        loss = denoising_loss(network, prompt_ids, noisy, codes, adapter, training.loss_backend)
        return loss.item(), checksum
