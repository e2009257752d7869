"""The prompts of the `sample` command, checked before torch is imported."""

import itertools
from dataclasses import dataclass

import tokenstream
from trainer.errors import UserError
from trainer.io.benchmarks import Benchmark, GenEval, VBench

_USUAL_COLUMN = "caption"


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
        """The texts to sample, the benchmark that they are for, and the samples of each."""
        if layout is None:
            if self.rewritten:
                raise UserError("--rewritten applies only to a --layout.")
            return self._listed(self.limit), None, samples or 1
        count = self.limit and len(self.typed) + self.limit
        if layout == VBench.name:
            prompts, samples = self._listed(None), samples or VBench.usual_samples
            benchmark: Benchmark = VBench(prompts[:count], samples)
        else:
            if self.file is None or self.typed or self.column != _USUAL_COLUMN:
                raise UserError(
                    "--layout geneval takes --prompts evaluation_metadata.jsonl, "
                    "and neither --prompt nor --column."
                )
            lines, prompts = GenEval.read(tokenstream.fetch(self.file))
            benchmark, samples = GenEval(lines[:count]), samples or GenEval.usual_samples
        # The whole lists are compared, since one line too few shifts all that follow.
        texts = _texts(self.rewritten, self.rewritten_column) if self.rewritten else prompts
        if len(texts) != len(prompts):
            raise UserError(
                f"{self.rewritten} has {len(texts):,} texts for {len(prompts):,} prompts. "
                "--rewritten needs one for each, in the same order."
            )
        return texts[:count], benchmark, samples

    def _listed(self, limit: int | None) -> list[str]:
        return self.typed + (_texts(self.file, self.column, limit) if self.file else [])


def _texts(source: str, column: str, limit: int | None = None) -> list[str]:
    with tokenstream.Stream(
        source, batch_size=256, column=column, shuffle=False, world_size=1
    ) as stream:
        return list(itertools.islice((text for batch in stream for text in batch.text), limit))
