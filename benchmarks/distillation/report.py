"""The distillation benchmark's table and plot."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from trainer.models.ursa.scoring.scores import gap_closed

_PLOTTED = ("Gap closed", "Variance", "Motion")


@dataclass
class Result:
    flops: float
    # The run's `judged.json`.
    scores: dict[str, dict[str, float]]

    def shares(self, sampler: str = "student") -> dict[str, float]:
        own, teacher = self._of(sampler), self._of("teacher_many_steps")
        one_step = self._of("teacher_1_step")
        return {
            "Gap closed": gap_closed(own["frechet"], one_step["frechet"], teacher["frechet"]),
            "Variance": own["variance"] / teacher["variance"],
            "Motion": own["motion"] / teacher["motion"],
            "Match": own["prompt_match"],
            "Flawless": own["flawless"],
        }

    def _of(self, sampler: str) -> dict[str, float]:
        (name,) = (name for name in self.scores["frechet"] if name.startswith(sampler))
        return {score: values[name] for score, values in self.scores.items()}


def table(results: Mapping[str, list[Result]]) -> str:
    """In Markdown, with one figure per seed."""

    def row(title: str, flops: str, runs: Iterable[Result], sampler: str) -> list[str]:
        columns = zip(*(run.shares(sampler).values() for run in runs), strict=True)
        return [title, flops, *(" / ".join(f"{100 * v:.1f}" for v in seeds) for seeds in columns)]

    first = next(iter(results.values()))
    heading = ["", "TFLOP", *(f"{name}, %" for name in first[0].shares())]
    rows = [
        heading,
        ["---", *["--:"] * (len(heading) - 1)],
        row("teacher, many steps", "", first, "teacher_many_steps"),
        row("teacher, 1 step", "", first, "teacher_1_step"),
        *(row(case, f"{r[0].flops / 1e12:.1f}", r, "student") for case, r in results.items()),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def plot(results: Mapping[str, list[Result]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, score in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED, strict=True):
        axes.axhline(1, color="grey", linestyle=":", label="teacher")
        for (case, runs), marker in zip(results.items(), "osDv^PX", strict=False):
            costs, values = [r.flops / 1e12 for r in runs], [r.shares()[score] for r in runs]
            axes.scatter(costs, values, label=case, marker=marker)
        axes.set(title=score, xlabel="TFLOP, with pool and fit")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)
