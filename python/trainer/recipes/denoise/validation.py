"""The loss on held-out rows, under the same noise every time."""

import math
import zlib
from typing import NamedTuple

import torch

from trainer.draws import Draws
from trainer.engine.world import World
from trainer.models.pretrained import digest
from trainer.models.ursa.denoising import corrupted, denoising_loss
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import URSA
from trainer.recipes.denoise.data import GridData, Rows
from trainer.recipes.denoise.settings import DenoiseSettings
from trainer.transfer import send


class HeldOutLoss(NamedTuple):
    loss: float
    rows: int
    # The same for two losses only if they are of the same rows, corrupted alike.
    basis: str


class Validation:
    def __init__(
        self, settings: DenoiseSettings, data: GridData, path: MetricPath, world: World
    ) -> None:
        self._settings, self._data, self._path, self._world = settings, data, path, world
        self._stream = data.held_out(world)
        self._start = self._stream.state_dict()

    @torch.no_grad()
    def __call__(self, network: URSA, adapter: str | None = None) -> HeldOutLoss:
        """The mean over the rows. A row's noise follows from its position, on any world size."""
        world, training, count = self._world, self._settings.training, self._stream.num_rows
        per_frame, backend = self._settings.denoise.time_per_frame, training.loss_backend
        self._stream.load_state_dict(self._start)
        scored = []
        for first in range(0, count, world.size):
            position, row = first + world.rank, world.each(self._next_row)
            prompt_ids = self._data.whole_prompts(row)
            checksum = zlib.crc32(prompt_ids.numpy().tobytes() + row.codes.numpy().tobytes())
            prompt_ids, codes = send(prompt_ids, world.device), send(row.codes, world.device)
            draws = Draws(training.seed, 0, range(position, position + 1), "validation ")
            noisy = corrupted(self._path, codes, draws, per_frame, backend)
            loss = denoising_loss(network, prompt_ids, noisy, codes, adapter, backend)
            # Past the end, the stream begins again. Those rows only keep the ranks in step.
            if position < count:
                scored.append((position, checksum, loss.item()))
        _, checksums, losses = zip(
            *sorted(row for rank in world.gather(scored) for row in rank), strict=True
        )
        return HeldOutLoss(math.fsum(losses) / count, count, digest([checksums, per_frame]))

    def _next_row(self) -> Rows:
        return self._data.read(self._stream, next(self._stream), slice(0, 1))
