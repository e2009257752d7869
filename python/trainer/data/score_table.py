"""The table that `score` writes and `data encode --score` reads: JSON Lines, a row per sample."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import read_text, remove, write_text
from trainer.io.samples import SampleFile


class _Row(NamedTuple):
    path: str
    prompt: str
    score: float
    model: str
    # Of the sample and the model. A score is reused only while this stays the same.
    fingerprint: str


class ScoreTable:
    """One model's scores. They wait in a journal, so that no reader meets half of a table."""

    def __init__(self, path: Path, model: str) -> None:
        if path.suffix != ".jsonl":
            raise UserError(f"--output {path} must end in .jsonl, since the table is JSON Lines.")
        self.path, self._model = path, model
        self._journal = path.with_name(f".{path.name}.journal")

    def known(self) -> dict[str, float]:
        """Return earlier scores by fingerprint. Refuse a file that is not this model's table."""
        scores = {row.fingerprint: row.score for row in self._rows()}
        for line in _lines(self._journal):
            with suppress(ValueError):  # A kill may have cut it short.
                scores |= json.loads(line)
        return scores

    def note(self, scores: Mapping[str, float]) -> None:
        """Add scores, by fingerprint, to the journal."""
        with explaining_os_errors(f"{self.path} cannot be written"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._journal.open("a") as journal:
                journal.write(f"\n{json.dumps(scores)}")

    def write(self, samples: Mapping[SampleFile, str], scores: Mapping[str, float]) -> None:
        """Write the whole table, given each sample's fingerprint and the scores by fingerprint."""
        self._rows()  # Another command may have taken the name meanwhile.
        lines = []
        for sample, fingerprint in samples.items():
            file = sample.path.parent.resolve() / sample.path.name
            path = os.path.relpath(file, self.path.parent.resolve())
            row = _Row(path, sample.prompt, scores[fingerprint], self._model, fingerprint)
            lines.append(json.dumps(row._asdict(), ensure_ascii=False) + "\n")
        write_text(self.path, "".join(lines))
        remove(self._journal)

    def _rows(self) -> list[_Row]:
        advice = "Give another --output, or remove it."
        rows = []
        for number, line in enumerate(_lines(self.path), 1):
            try:
                rows.append(row := _Row(**json.loads(line)))
            except (ValueError, TypeError):
                raise UserError(
                    f"{self.path} exists, and its line {number} is not one that `score` writes. "
                    f"{advice}"
                ) from None
            if row.model != self._model:
                raise UserError(f"{self.path} holds the scores of {row.model}. {advice}")
        return rows


def _lines(path: Path) -> list[str]:
    # Not `splitlines`, which also splits at characters that JSON leaves as they are in a text.
    text = read_text(path).rstrip() if path.exists() else ""
    return text.split("\n") if text else []
