"""The recipe's streams."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import tokenstream
from trainer.compute.world import World
from trainer.config.settings import LoaderSettings
from trainer.data.held_out import HeldOutRows, ScoredRows, check_same_holdout
from trainer.data.memo import scanned
from trainer.data.rows import blaming, rows_of
from trainer.data.streams import open_stream, training_stream
from trainer.io.terminal import log
from trainer.recipes.dpo.pairs import SCORES, PairReader, Pairs, checked_scores
from trainer.recipes.dpo.settings import DPOSettings

_ROWS_A_SWEEP = 256


class PairData:
    def __init__(self, settings: DPOSettings, config: Any) -> None:
        self._settings, self._dpo = settings, settings.dpo
        self.reader = PairReader(config, settings.dpo.branches)
        self._training_options: dict[str, Any] = {
            "objects": self.reader.columns,
            "shuffle": settings.dpo.shuffle,
            "holdout": settings.evaluation.holdout,
        }

    def training(self, world: World) -> tokenstream.Stream:
        """Open the stream of one batch per update, whose order is the same on any world size."""
        dpo, settings = self._dpo, self._settings
        _check_scores(dpo.data, settings.dataloader)
        size, options = dpo.batch_size_per_gpu, self._training_options
        return training_stream(dpo.data, settings.dataloader, settings, world, size, **options)

    def held_out(self, world: World) -> HeldOutRows[Pairs]:
        settings, size = self._settings, self._dpo.batch_size_per_gpu
        rows = ScoredRows.of(settings.evaluation, self._dpo.data, settings.dataloader)
        if settings.evaluation.data:
            _check_scores(rows.source, rows.loader)

        def read(stream: tokenstream.Stream, batch: tokenstream.Batch) -> Pairs:
            return self.reader.read(stream, batch, size)[0]

        return HeldOutRows(rows, size, world, read, objects=self.reader.columns)

    def check_holdout(self, state: Mapping[str, Any]) -> None:
        check_same_holdout(
            state,
            self._settings,
            self._dpo.data,
            self._settings.dataloader,
            **self._training_options,
        )

    def first_pairs(self, count: int) -> list[Pairs]:
        options = {"objects": self.reader.columns, "shuffle": False, "batch_size": 1}
        with open_stream(self._dpo.data, self._settings.dataloader, **options) as stream:
            return [self.reader.read(stream, row, 1)[0] for row in islice(stream, count)]


def _check_scores(source: Any, loader: LoaderSettings) -> None:
    """Check every row's scores before training: unlike the tensors, they are quick to read."""
    files = list(source) if isinstance(source, dict) else source
    with open_stream(
        files, loader, batch_size=_ROWS_A_SWEEP, objects=SCORES, shuffle=False
    ) as stream:
        if empty := stream.skipped["empty"]:
            log.warning(
                f"{tokenstream.redact(str(source))}: pairs whose {loader.caption_field} is empty "
                f"are left out, {empty:,} in all. To keep them, set dataloader.caption_field to a "
                "text column that every row has, such as data_source."
            )
        scanned("scores", stream, loader, _check_each_score)


def _check_each_score(stream: tokenstream.Stream) -> None:
    for batch in stream:
        for row_id, row in zip(batch.row_ids, rows_of(batch), strict=True):
            with blaming(stream, row_id):
                checked_scores(row)
