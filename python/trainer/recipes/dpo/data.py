"""The recipe's streams."""

from typing import Any

import tokenstream
from trainer.compute.world import World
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

    def training(self, world: World) -> tokenstream.Stream:
        """Each batch is one update's. Their order is then the same on any world size."""
        dpo, settings = self._dpo, self._settings
        self._check_scores(dpo.data)
        return training_stream(
            dpo.data,
            settings.dataloader,
            settings,
            world,
            dpo.batch_size_per_gpu,
            objects=self.reader.columns,
            shuffle=dpo.shuffle,
            holdout=settings.evaluation.holdout,
        )

    def validation(self, world: World) -> tokenstream.Stream:
        """Endless, so that every rank has a full batch in the last round too."""
        dpo, held = self._dpo, self._settings.evaluation
        if held.data:
            self._check_scores(held.data)
        return self._in_order(
            held.data or dpo.data,
            batch_size=dpo.batch_size_per_gpu,
            rank=world.rank,
            world_size=world.size,
            holdout=held.holdout,
            split="holdout" if held.holdout else "train",
        )

    def first_pairs(self, count: int) -> list[Pairs]:
        with self._in_order(self._dpo.data, batch_size=1) as stream:
            count = min(count, stream.num_rows)
            return [self.reader.read(stream, next(stream), 1)[0] for _ in range(count)]

    def _in_order(self, source: Any, **options: Any) -> tokenstream.Stream:
        options |= {"objects": self.reader.columns, "shuffle": False, "epochs": None}
        return open_stream(source, self._settings.dataloader, **options)

    def _check_scores(self, source: Any) -> None:
        """Of every row, before training: unlike the tensors, they are quick to read."""
        files = list(source) if isinstance(source, dict) else source
        options = {"batch_size": _ROWS_A_SWEEP, "objects": SCORES, "shuffle": False}
        with open_stream(files, self._settings.dataloader, **options) as stream:
            if empty := stream.skipped["empty"]:
                column = self._settings.dataloader.caption_field
                log.warning(
                    f"{tokenstream.redact(str(source))}: pairs whose {column} is empty are left "
                    f"out, {empty:,} in all. To keep them, set dataloader.caption_field to a text "
                    "column that every row has, such as data_source."
                )
            scanned("scores", stream, self._settings.dataloader, _check_each_score)


def _check_each_score(stream: tokenstream.Stream) -> None:
    for batch in stream:
        for row_id, row in zip(batch.row_ids, rows_of(batch), strict=True):
            with blaming(stream, row_id):
                checked_scores(row)
