"""The recipe's streams, and what a step takes from their rows."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.data.rows import blaming
from trainer.data.streams import open_stream, training_stream
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.grids import COLUMNS, read_grids
from trainer.recipes.ursa.denoise.captions import Caption, draw_prompts
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.survey import Grids, check_motion_scores, survey_grids
from trainer.recipes.ursa.ursa_cache import with_caches_as_parquet


@dataclass(frozen=True)
class Rows:
    codes: Tensor
    # As the stream tokenised them.
    prompt_ids: Tensor
    # Only if prompts vary by more than dropout, and so must be tokenised at each use.
    captions: list[Caption] | None


class GridData:
    def __init__(self, settings: DenoiseSettings, base: URSACheckpoint) -> None:
        self._settings, self._objective, self._base = settings, settings.denoise, base
        named = (self._objective.short_caption_column, self._objective.motion_column)
        self._options = {
            "columns": [*COLUMNS, *filter(None, named)],
            **base.tokenizer.options(
                self._objective.max_prompt_length, self._objective.motion_score
            ),
        }

    def survey(self) -> Grids:
        """Check the shape and motion score of every row, and return the shapes to train on."""
        settings, column = self._settings, self._objective.motion_column
        grids = training_grids(settings)
        grids.check_batches(self._objective.batch_size_per_gpu)
        if held := settings.evaluation.data:
            survey_grids(_readable(held, settings), settings.dataloader)
        for source in (self._objective.data, held):
            if source and column:
                source = _readable(source, settings)
                check_motion_scores(source, settings.dataloader, column, _motion_score)
        return grids

    def training(self, world: World) -> tokenstream.Stream:
        settings = self._settings
        return training_stream(
            _readable(self._objective.data, settings),
            settings.dataloader,
            settings,
            world,
            self._objective.batch_size_per_gpu,
            holdout=settings.evaluation.holdout,
            **self._options,
        )

    def held_out(self, world: World) -> tokenstream.Stream:
        """One row at a time, and endless, so that every rank has one in the last round too."""
        held = self._settings.evaluation
        split = {} if held.data else {"holdout": held.holdout, "split": "holdout"}
        options = self._options | split | {"rank": world.rank, "world_size": world.size}
        return _in_order(held.data or self._objective.data, self._settings, **options)

    def first_prompts(self, count: int) -> Tensor:
        """Of the held-out rows, if there are any."""
        if self._settings.evaluation.has_data:
            stream = self.held_out(World())
        else:
            stream = _in_order(self._objective.data, self._settings, **self._options)
        with stream:
            rows = [self.read(stream, next(stream), slice(0, 1)) for _ in range(count)]
        return torch.cat([self.whole_prompts(row) for row in rows])

    def read(self, stream: tokenstream.Stream, batch: tokenstream.Batch, rows: slice) -> Rows:
        codes = read_grids(stream, batch, rows, self._base.config.lm_head_size)
        captions = None
        if self._objective.varies_captions:
            captions = [self._caption(stream, batch, row) for row in range(rows.start, rows.stop)]
        return Rows(codes, self._base.tokenizer.ids_of(batch)[rows], captions)

    def drawn_prompts(self, rows: Rows, draws: Draws) -> Tensor:
        """For training. Emptied prompts teach the unconditional branch that guidance needs."""
        objective = self._objective
        if rows.captions is None:
            emptied = torch.from_numpy(draws.chance("prompt dropout", objective.prompt_dropout, 1))
            return rows.prompt_ids.masked_fill(emptied, self._base.tokenizer.pad_id)
        prompts = draw_prompts(
            rows.captions,
            draws,
            short=objective.short_caption_probability,
            motion=objective.motion_share,
            dropout=objective.prompt_dropout,
        )
        return self._base.tokenizer.encode(prompts, objective.max_prompt_length)

    def whole_prompts(self, rows: Rows) -> Tensor:
        """Each caption in full, after its motion score."""
        if rows.captions is None:
            return rows.prompt_ids
        prompts = [caption.prompt() for caption in rows.captions]
        return self._base.tokenizer.encode(prompts, self._objective.max_prompt_length)

    def _caption(self, stream: tokenstream.Stream, batch: tokenstream.Batch, row: int) -> Caption:
        objective = self._objective
        if not batch.text:
            raise UserError(
                f"The column {self._settings.dataloader.caption_field} holds token ids, but "
                "denoise.short_caption_probability, motion_column and motion_probability need text."
            )
        cells = {name: values[row] for name, values in batch.columns.items()}
        with blaming(stream, batch.row_ids[row]):
            short = _short_caption(cells, objective.short_caption_column)
            column = objective.motion_column
            score = _motion_score(cells[column], column) if column else None
        return Caption(batch.text[row], short, objective.motion_score if score is None else score)


def training_grids(settings: DenoiseSettings) -> Grids:
    return survey_grids(_readable(settings.denoise.data, settings), settings.dataloader)


def _readable(source: Any, settings: DenoiseSettings) -> Any:
    return with_caches_as_parquet(source, settings.dataloader.cache_dir)


def _in_order(source: Any, settings: DenoiseSettings, **options: Any) -> tokenstream.Stream:
    options |= {"batch_size": 1, "shuffle": False, "epochs": None}
    return open_stream(_readable(source, settings), settings.dataloader, **options)


def _short_caption(cells: Mapping[str, Any], column: str | None) -> str | None:
    cell = cells[column] if column else None
    if _is_gap(cell):
        return None
    if not isinstance(cell, str):
        raise ValueError(f"`{column}`, the denoise.short_caption_column, is {cell}, not text")
    return cell


def _motion_score(cell: Any, column: str) -> float | None:
    if _is_gap(cell):
        return None
    if not isinstance(cell, numbers.Real) or not 0 <= float(cell) < math.inf:
        raise ValueError(
            f"`{column}`, the denoise.motion_column, is {cell!s:.40}, not a number from 0"
        )
    return float(cell)


def _is_gap(cell: object) -> bool:
    """A column of numbers has NaN in its gaps."""
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, numbers.Real) and math.isnan(cell))
