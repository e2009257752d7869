"""Prompts and responses from the user's files."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import tokenstream
from trainer.compute.world import World
from trainer.data.held_out import ScoredRows
from trainer.data.streams import open_stream
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.terminal import log
from trainer.recipes.text_diffusion.pubmedqa import DECISIONS, MARKER, stated_decision
from trainer.recipes.text_diffusion.settings import RecordLoaderSettings, TextDiffusionSettings

_ROWS_A_SWEEP = 4096
_EXPLANATION = "long_response"
_HELD_OUT = "held_out_prompts"


@dataclass(frozen=True)
class Record:
    row_id: int
    prompt: str
    response: str
    # Yes, no or maybe, if the response states one.
    decision: str | None


class _BadRecord(Exception):
    pass


class Records:
    """A source of records, read through once so that a bad one is found before any model loads."""

    def __init__(
        self,
        source: Any,
        loader: RecordLoaderSettings,
        settings: TextDiffusionSettings,
        holdout: int = 0,
    ) -> None:
        self._source, self._settings, self._loader = source, settings, loader
        self._name = tokenstream.redact(str(source))
        self._answers = settings.text_diffusion.answers
        self._fields = [self._loader.response_field] + [_EXPLANATION] * (self._answers == "long")
        self._left_out: set[int] = set()
        self._rows = rows = self._open_in_order()
        self.count = sum(1 for _ in self._checked(rows))
        self._report_skipped()
        if self.count <= holdout:
            advice = f", and evaluation.holdout={holdout} leaves none" if holdout else ""
            raise UserError(f"{self._name} has {self.count:,} usable records{advice}.")
        self.held_out = self.first(holdout)
        self._left_out |= {record.row_id for record in self.held_out}
        self.count -= holdout
        self.held_out_digest = digest([record.prompt for record in self.held_out])

    @classmethod
    def scored(cls, settings: TextDiffusionSettings) -> Self:
        """Open the source of the records that the run is scored on."""
        rows = ScoredRows.of(settings.evaluation, settings.text_diffusion.data, settings.dataloader)
        return cls(rows.source, cast(RecordLoaderSettings, rows.loader), settings, rows.holdout)

    def holds_out_as_in(self, state: Mapping[str, Any]) -> bool:
        """Return whether a stream's state, if it says, had the same prompts held out."""
        return bool(state.get(_HELD_OUT, self.held_out_digest) == self.held_out_digest)

    def first(self, count: int | None) -> list[Record]:
        """Return the first records that are not held out, in the files' order. None is all."""
        with self._open_in_order() as rows:
            kept = (record for batch in rows for record in self.kept(batch))
            return list(itertools.islice(kept, count))

    def kept(self, batch: tokenstream.Batch) -> Iterator[Record]:
        for row, row_id in enumerate(batch.row_ids.tolist()):
            if row_id not in self._left_out:
                yield self._record(batch, row)

    def locate(self, record: Record) -> str:
        return self._rows.locate(record.row_id)

    def shuffled(self, world: World) -> "TrainingStream":
        options = {"objects": self._fields, "seed": self._settings.training.seed, "epochs": None}
        rows = open_stream(self._source, self._loader, batch_size=1, **options)
        return TrainingStream(self, rows, self._settings.global_batch(world.size), world)

    def _open_in_order(self) -> tokenstream.Stream:
        files = list(self._source) if isinstance(self._source, dict) else self._source
        options = {"objects": self._fields, "batch_size": _ROWS_A_SWEEP, "shuffle": False}
        return open_stream(files, self._loader, **options)

    def _checked(self, rows: tokenstream.Stream) -> Iterator[Record]:
        for batch in rows:
            for row, row_id in enumerate(batch.row_ids.tolist()):
                try:
                    yield self._record(batch, row)
                except _BadRecord as cause:
                    problem = f"{rows.locate(row_id)}: {cause}"
                    if not self._loader.skip_bad_rows:
                        raise UserError(
                            f"{problem} To skip such records, set dataloader.skip_bad_rows=true."
                        ) from None
                    if not self._left_out:
                        log.warning(problem)
                    self._left_out.add(row_id)

    def _report_skipped(self) -> None:
        skipped = self._rows.skipped
        counts = {
            "bad": skipped["bad"] + len(self._left_out),
            f"without a {self._loader.caption_field}": skipped["empty"],
            "filtered": skipped["filtered"],
        }
        if parts := [f"{count:,} {cause}" for cause, count in counts.items() if count]:
            log.warning(f"{self._name}: records are skipped: {', '.join(parts)}.")

    def _record(self, batch: tokenstream.Batch, row: int) -> Record:
        if batch.input_ids is not None:
            raise UserError(f"{self._name}: {self._loader.caption_field} must hold text.")
        row_id, prompt = int(batch.row_ids[row]), batch.text[row]
        response, *explanation = (self._text(batch.columns[f][row], f) for f in self._fields)
        if self._answers == "plain":
            return Record(row_id, prompt, response, stated_decision(response))
        if (decision := response.strip().lower()) not in DECISIONS:
            raise _BadRecord(
                f"{self._fields[0]} is {response[:40]!r}, but text_diffusion.answers="
                f"{self._answers} needs yes, no or maybe. For any text, use answers=plain."
            )
        parts = [*map(str.strip, explanation), MARKER + decision]
        return Record(row_id, prompt, " ".join(parts), decision)

    def _text(self, value: Any, field: str) -> str:
        if isinstance(value, int | float):  # An answer such as 42 is often saved as a number.
            value = json.dumps(value) if math.isfinite(value) else None
        if value is None or (isinstance(value, str) and not value.strip()):
            setting = (
                "text_diffusion.answers" if field == _EXPLANATION else "dataloader.response_field"
            )
            raise _BadRecord(f"{field}, which {setting} asks for, is missing or empty.")
        if not isinstance(value, str):
            raise _BadRecord(f"{field} must be text, not a {type(value).__name__}.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise _BadRecord(f"{field} is not valid Unicode.") from None
        return value


class TrainingStream:
    """This rank's records of each step.

    tokenstream cannot leave out given rows, so every rank reads the whole order and passes over
    them. The state stays a position in that order, which any number of ranks can resume.
    """

    def __init__(
        self, records: Records, rows: tokenstream.Stream, batch_size: int, world: World
    ) -> None:
        self._records, self._rows, self._batch_size = records, rows, batch_size
        share = batch_size // world.size
        self._own = slice(world.rank * share, (world.rank + 1) * share)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Record]:
        kept = (record for row in self._rows for record in self._records.kept(row))
        return list(itertools.islice(kept, self._batch_size))[self._own]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._rows.close()

    def state_dict(self) -> dict[str, Any]:
        return self._rows.state_dict() | {_HELD_OUT: self._records.held_out_digest}

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None:
        """Move to a saved position. Changed data must still hold out the same prompts."""
        try:
            self._rows.load_state_dict(state)
        except tokenstream.DataChangedError as error:
            if not self._records.holds_out_as_in(state):
                held = len(self._records.held_out)
                raise tokenstream.DataChangedError(
                    f"{error}, and other prompts would be held out. "
                    f"Keep those of the first {held:,} usable records as they were"
                ) from None
            self._rows.load_state_dict(state, allow_changed_data=allow_changed_data)
