"""Read and check the prompts of the `sample` command, before torch is imported."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import tokenstream
from trainer.data.flag_advice import advising_flags
from trainer.errors import UserError
from trainer.io.benchmarks import VBENCHES, Benchmark, GenEval

_USUAL_COLUMN = "caption"


class _Texts(NamedTuple):
    texts: list[str]
    # If blank rows were left out, the row of each text, counted from 0.
    rows: list[int] | None


@dataclass(frozen=True)
class PromptSources:
    typed: list[str]
    file: str | None
    column: str
    limit: int | None
    rewritten: str | None
    rewritten_column: str

    def __post_init__(self) -> None:
        if self.file is None and not self.typed:
            raise UserError("Nothing to sample: give --prompt TEXT or --prompts FILE.")
        if self.file is None and self.limit:
            raise UserError("--limit applies only to --prompts FILE.")
        if self.rewritten is None and self.rewritten_column != _USUAL_COLUMN:
            raise UserError("--rewritten-column applies only to --rewritten FILE.")

    def read(
        self, layout: str | None, samples: int | None
    ) -> tuple[list[str], Benchmark | None, int]:
        """Return the texts to sample, their benchmark if any, and the samples per text."""
        if layout is None:
            if self.rewritten:
                raise UserError("--rewritten applies only to a --layout.")
            return self._listed(self.limit).texts, None, samples or 1
        count = self.limit and len(self.typed) + self.limit
        if kind := VBENCHES.get(layout):
            listed, samples = self._listed(None), samples or kind.usual_samples
            benchmark: Benchmark = kind(listed.texts[:count], samples)
        else:
            if self.file is None or self.typed or self.column != _USUAL_COLUMN:
                raise UserError(
                    "--layout geneval takes --prompts evaluation_metadata.jsonl, "
                    "and neither --prompt nor --column."
                )
            lines, prompts = GenEval.read(tokenstream.fetch(self.file))
            listed = _Texts(prompts, None)
            benchmark, samples = GenEval(lines[:count]), samples or GenEval.usual_samples
        return self._sampled_for(listed)[:count], benchmark, samples

    def _listed(self, limit: int | None) -> _Texts:
        if self.file is None:
            return _Texts(self.typed, None)
        texts, rows = _read(self.file, self.column, "--column", limit)
        typed = len(self.typed)
        return _Texts(self.typed + texts, rows and [*range(typed), *(typed + n for n in rows)])

    def _sampled_for(self, prompts: _Texts) -> list[str]:
        """Return the --rewritten texts, once they line up with the prompts, or else the prompts."""
        if self.rewritten is None:
            return prompts.texts
        texts, rows = _read(self.rewritten, self.rewritten_column, "--rewritten-column")
        advice = "--rewritten needs one for each, in the same order."
        if len(texts) != len(prompts.texts):
            counts = f"{len(texts):,} texts for {len(prompts.texts):,} prompts"
            raise UserError(f"{self.rewritten} has {counts}. {advice}")
        if rows and prompts.rows and rows != prompts.rows:
            row = next(
                min(pair) for pair in zip(rows, prompts.rows, strict=True) if pair[0] != pair[1]
            )
            raise UserError(
                f"Row {row + 1} is blank in only one of {self.file} and {self.rewritten}, so "
                f"their texts would be mismatched. {advice}"
            )
        return texts


def _read(source: str, column: str, flag: str, limit: int | None = None) -> _Texts:
    with (
        advising_flags(column=flag),
        tokenstream.Stream(
            source, batch_size=256, column=column, shuffle=False, world_size=1
        ) as stream,
    ):
        rows = (row for batch in stream for row in zip(batch.text, batch.row_ids, strict=True))
        taken = list(itertools.islice(rows, limit))
        places = [int(place) for _, place in taken] if stream.skipped["empty"] else None
        return _Texts([text for text, _ in taken], places)
