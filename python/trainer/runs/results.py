"""Read what a run has measured: its logged metrics, and the files of its evaluations."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from trainer.errors import explaining_os_errors
from trainer.io.terminal import log
from trainer.runs import migrations
from trainer.runs.folder import RunFolder

HELD_OUT = "eval/"
# `X_error` is the standard error of `X`. The other two are the ends of an interval around it.
_QUALIFIERS = ("_error", "_low", "_high")
_SET_OF_SAMPLES = re.compile("(teacher|student)(_.*)?")
# These say which weights an evaluation is of, and how it was run.
_NOT_SCORES = ("step", "ema", "changed_settings")


def starting_metrics(run: RunFolder) -> Path:
    """Return the file of step 0's scores. Every line of metrics.jsonl is an update's."""
    return run.path / "metrics-at-start.jsonl"


def logged_lines(run: RunFolder) -> Iterator[dict[str, Any]]:
    """Yield the metrics of each logged step, also while the run is writing them."""
    for path in filter(Path.exists, (starting_metrics(run), run.metrics)):
        damaged = []
        with explaining_os_errors(f"{path} cannot be read"), path.open(errors="replace") as file:
            for number, text in enumerate(file, 1):
                if line := _parsed(text):
                    yield line
                elif text.endswith("\n"):  # Otherwise it is still being written.
                    damaged.append(number)
        if damaged:
            log.warning(
                f"{path}, line {damaged[0]}: not a JSON object with a step. "
                f"Such lines are left out ({len(damaged):,} in all)."
            )


def _parsed(text: str) -> dict[str, Any] | None:
    try:
        line = json.loads(migrations.upgrade_metrics(text))
    except (ValueError, RecursionError):
        return None
    return line if isinstance(line, dict) and type(line.get("step")) is int else None


def is_qualifier(name: str, among: Mapping[str, object]) -> bool:
    """Return whether a name is that of another one's error, or of an end of its interval."""
    return name.endswith(_QUALIFIERS) and name.rpartition("_")[0] in among


@dataclass(frozen=True)
class Score:
    """A number, with its standard error or its interval where that is known."""

    value: float
    error: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def bounds(self) -> tuple[float, float]:
        """The ends of its error bar."""
        error = self.error or 0
        low = self.value - error if self.low is None else self.low
        high = self.value + error if self.high is None else self.high
        return min(low, self.value), max(high, self.value)

    def __str__(self) -> str:
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:.4g}"
        if self.error is not None:
            return f"{value} ± {self.error:.2g}"
        if self.low is None and self.high is None:
            return value
        low, high = ("?" if end is None else f"{end:.3g}" for end in (self.low, self.high))
        return f"{value} ({low} to {high})"


@dataclass
class Scores:
    """The numbers of one evaluation. Those in a group or a list have dotted names."""

    headline: str | None = None
    plain: dict[str, Score] = field(default_factory=dict)
    # By name, and then by the set of samples, such as `student_1_step`.
    by_set: dict[str, dict[str, Score]] = field(default_factory=dict)
    # The teacher's scores at each of several step counts.
    ladder: list[dict[str, Score]] = field(default_factory=list)

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """Take the content of an `eval.json`. Text is left out, since it may be a local path."""
        headline, ladder = stored.get("headline"), stored.get("ladder")
        scores = cls(headline if isinstance(headline, str) else None)
        scores._add(stored, "")
        if isinstance(ladder, list):
            scores.ladder = [cls.of(rung).plain for rung in ladder if isinstance(rung, dict)]
        return scores

    @classmethod
    def logged_in(cls, line: Mapping[str, Any]) -> Self:
        """Take the held-out scores from a line of metrics."""
        values = {n.removeprefix(HELD_OUT): v for n, v in line.items() if n.startswith(HELD_OUT)}
        for name in [name for name in values if f"teacher_{name}" in values]:
            teacher = values.pop(f"teacher_{name}")
            values[name] = {"teacher_many_steps": teacher, "student": values[name]}
        return cls.of(values)

    @property
    def sets(self) -> list[str]:
        return list({name: None for sets in self.by_set.values() for name in sets})

    def __bool__(self) -> bool:
        return bool(self.plain or self.by_set or self.ladder)

    def _add(self, group: Mapping[str, Any], prefix: str) -> None:
        for name, value in group.items():
            if name in (*_NOT_SCORES, "ladder") or is_qualifier(name, group):
                continue
            label, qualifiers = prefix + name, [group.get(name + end) for end in _QUALIFIERS]
            if _number(value) is not None:
                self.plain[label] = Score(value, *map(_number, qualifiers))
            elif isinstance(value, list):
                self._add({str(index): item for index, item in enumerate(value)}, f"{label}.")
            elif not isinstance(value, dict) or not value:
                continue
            elif all(map(_SET_OF_SAMPLES.fullmatch, value)):
                self.by_set[label] = {
                    key: Score(number, *(_entry(each, key) for each in qualifiers))
                    for key, number in value.items()
                    if _number(number) is not None
                }
            elif value.keys() >= {"steps", "low", "high"}:
                rest = dict(value)
                steps, low, high = (_number(rest.pop(key)) for key in ("steps", "low", "high"))
                if steps is not None:
                    self.plain[label] = Score(steps, low=low, high=high)
                self._add(rest, f"{label}.")
            else:
                self._add(value, f"{label}.")


def _number(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _entry(mapping: object, key: str) -> float | None:
    return _number(mapping.get(key)) if isinstance(mapping, dict) else None
