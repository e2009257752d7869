"""The distillation benchmark's table and plot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from matplotlib.figure import Figure

PARTS = ("layout", "texture", "flicker")
# Each column's digits after the point.
_COLUMNS = {"Equivalent steps": 1, "Layout": 3, "Texture": 3, "Flicker": 3, "Variance, %": 0}
_TEACHER_RUNGS = (1, 4, 8, 16)


@dataclass
class Result:
    flops: float
    # As in `eval.json`.
    scores: dict[str, Any]

    def figures(self) -> list[float]:
        """Return the student's figure for each of the table's columns."""
        (student,) = (name for name in self.scores["variance"] if name.startswith("student"))
        own = {name: self.scores[name][student] for name in (*PARTS, "variance")}
        return [self.scores["equivalent_steps"]["steps"], *self._beside_the_teacher(own)]

    def teacher_figures(self, steps: int) -> list[float]:
        (rung,) = (rung for rung in self.scores["ladder"] if rung["steps"] == steps)
        return [steps, *self._beside_the_teacher(rung)]

    def _beside_the_teacher(self, own: Mapping[str, float]) -> list[float]:
        variance = own["variance"] / self.scores["variance"]["teacher_many_steps"]
        return [*(own[part] for part in PARTS), 100 * variance]


def table(results: Mapping[str, list[Result]]) -> str:
    """In Markdown, with the mean and standard deviation over the seeds."""

    def row(title: str, flops: str, seeds: list[list[float]]) -> list[str]:
        return [title, flops, *map(_cell, zip(*seeds, strict=True), _COLUMNS.values())]

    first = next(iter(results.values()))[0]
    rows = [
        ["", "TFLOP", *_COLUMNS],
        ["---", *["--:"] * (len(_COLUMNS) + 1)],
        *(row(f"teacher at {n}", "", [first.teacher_figures(n)]) for n in _TEACHER_RUNGS),
        *(
            row(case, f"{runs[0].flops / 1e12:.1f}", [run.figures() for run in runs])
            for case, runs in results.items()
        ),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def plot(results: Mapping[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for (case, runs), marker in zip(results.items(), "osDv^<>PX*hpd", strict=False):
        steps = [run.figures()[0] for run in runs]
        spread = stdev(steps) if len(steps) > 1 else None
        axes.errorbar(runs[0].flops / 1e12, fmean(steps), spread, fmt=marker, capsize=3, label=case)
    axes.set(xlabel="TFLOP, with pool and target", ylabel="Equivalent steps of the teacher's 30")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=100)


def _cell(seeds: Sequence[float], digits: int) -> str:
    spread = f" ± {stdev(seeds):.{digits}f}" if len(seeds) > 1 else ""
    return f"{fmean(seeds):.{digits}f}{spread}"
