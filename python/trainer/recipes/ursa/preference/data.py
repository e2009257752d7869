"""The recipe's streams, and the pairs in their rows."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tokenstream
from trainer.compute.world import World
from trainer.data.held_out import rows_identity
from trainer.data.streams import open_stream, training_stream
from trainer.engine.preferences import HeldOutPairs
from trainer.models.pretrained import digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.grids import read_grids
from trainer.recipes.ursa.preference.settings import PreferenceSettings
from trainer.recipes.ursa.survey import Grids, survey_grids

_CODES = ("codes_win", "codes_lose")
_COLUMNS = (*_CODES, "shape")


class Pairs(NamedTuple):
    # [B, P]
    prompt_ids: Tensor
    # [B, frames, rows, columns]
    winners: Tensor
    losers: Tensor


class PairData:
    def __init__(self, settings: PreferenceSettings, base: URSACheckpoint) -> None:
        self._settings, self._tuning = settings, settings.preference
        self._vocabulary, self._ids_of = base.config.lm_head_size, base.tokenizer.ids_of
        tokens = base.tokenizer.options(self._tuning.max_prompt_length, self._tuning.motion_score)
        self._options = {"columns": _COLUMNS, **tokens}

    def survey(self) -> Grids:
        """Check the shape of every row, and return the shapes to train on."""
        loader, size = self._settings.dataloader, self._tuning.batch_size_per_gpu
        grids = survey_grids(self._tuning.data, loader)
        grids.check_batches(size)
        if held := self._settings.evaluation.data:
            survey_grids(held, loader).check_batches(size)
        return grids

    def training(self, world: World) -> tokenstream.Stream:
        settings = self._settings
        return training_stream(
            self._tuning.data,
            settings.dataloader,
            settings,
            world,
            self._tuning.batch_size_per_gpu,
            holdout=settings.evaluation.holdout,
            **self._options,
        )

    def held_out(self, world: World) -> HeldOutPairs[Pairs]:
        size, seed = self._tuning.batch_size_per_gpu, self._settings.training.seed
        stream = self._shown(batch_size=size, rank=world.rank, world_size=world.size)
        read = partial(self.read, stream, rows=slice(0, size))
        return HeldOutPairs(stream, read, size, seed, world)

    def held_out_basis(self) -> str:
        """Return a name that two losses share only if they are of the same pairs, scored alike."""
        tuning, seed = self._tuning, self._settings.training.seed
        with self._shown(batch_size=1) as stream:
            return digest([rows_identity(stream), seed, tuning.beta, tuning.denoising_weight])

    def first_prompts(self, count: int) -> Tensor:
        with self._shown(batch_size=1) as stream:
            rows = [self.read(stream, next(stream), slice(0, 1)) for _ in range(count)]
        return torch.cat([row.prompt_ids for row in rows])

    def read(self, stream: tokenstream.Stream, batch: tokenstream.Batch, rows: slice) -> Pairs:
        grids = (read_grids(stream, batch, rows, self._vocabulary, name) for name in _CODES)
        return Pairs(self._ids_of(batch)[rows], *grids)

    def _shown(self, **options: Any) -> tokenstream.Stream:
        """The held-out rows, or the training rows if none are held out."""
        held = self._settings.evaluation
        split = {"holdout": held.holdout, "split": "holdout"} if held.holdout else {}
        source = held.data or self._tuning.data
        return _in_order(source, self._settings, **self._options, **split, **options)


def _in_order(source: Any, settings: PreferenceSettings, **options: Any) -> tokenstream.Stream:
    return open_stream(source, settings.dataloader, shuffle=False, epochs=None, **options)
