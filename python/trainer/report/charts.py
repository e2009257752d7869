"""Draw a report's charts as SVG. Their titles and the runs' names are left to the page."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from trainer.io.terminal import shown
from trainer.report.run import Curve
from trainer.runs.results import Score

# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOST_POINTS, _MOST_MARKERS = 300, 40
_SIZE = (3.8, 2.3)
_STYLE = {
    "text.parse_math": False,  # Or a name with two dollar signs would be read as a formula.
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # The same chart gives the same file.
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab0b8",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "xtick.color": "#59616b",
    "ytick.color": "#59616b",
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
}


def colour(run: int) -> str:
    return _COLOURS[run % len(_COLOURS)]


def curves(own: Mapping[int, Curve], teachers: Mapping[int, Curve]) -> bytes:
    """Overlay a metric's curves, given by the run's number. A teacher's is dashed."""

    def draw(axes: Axes) -> None:
        for run, curve in own.items():
            steps, values, low, high = thinned(curve)
            is_sparse = np.isfinite(values).sum() <= _MOST_MARKERS
            axes.plot(steps, values, color=colour(run), marker="o" if is_sparse else "")
            if not is_sparse:
                axes.fill_between(steps, low, high, color=colour(run), alpha=0.18, linewidth=0)
            elif np.isfinite(low).any():
                axes.vlines(steps, low, high, color=colour(run), linewidth=1)
        for run, curve in teachers.items():
            steps, values, _, _ = thinned(curve)
            marker = "_" if len(steps) == 1 else ""
            axes.plot(steps, values, color=colour(run), linestyle="--", linewidth=1, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    return _svg(draw)


def thinned(curve: Curve) -> Curve:
    """Merge neighbouring points of a long curve into their mean. Its band keeps their extremes."""
    if len(curve.steps) <= _MOST_POINTS:
        return curve
    starts = np.linspace(0, len(curve.steps), _MOST_POINTS, endpoint=False).astype(int)
    is_known = np.isfinite(curve.values)
    values = np.where(is_known, curve.values, np.nan)
    known = np.add.reduceat(is_known, starts, dtype=float)
    return Curve(
        np.add.reduceat(curve.steps, starts) / np.diff(starts, append=len(values)),
        np.add.reduceat(np.nan_to_num(values), starts) / np.where(known, known, np.nan),
        np.fmin.reduceat(np.fmin(values, curve.low), starts),
        np.fmax.reduceat(np.fmax(values, curve.high), starts),
    )


def error_bars(scores: Mapping[int, Mapping[str, Score]]) -> bytes:
    """Draw a score with a line for each set of samples, and on it a dot for each run."""
    labels = list({label: None for sets in scores.values() for label in sets})

    def draw(axes: Axes) -> None:
        for place, (run, sets) in enumerate(scores.items()):
            offset = 0.6 * ((place + 0.5) / len(scores) - 0.5)
            for label, score in sets.items():
                height = labels.index(label) + offset
                axes.plot(score.bounds, [height, height], color=colour(run), marker="|")
                axes.plot(score.value, height, color=colour(run), marker="o", markersize=4.5)
        axes.set_yticks(range(len(labels)), [shown(label).replace("_", " ") for label in labels])
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.xaxis.set_major_locator(MaxNLocator(4))

    return _svg(draw, left=0.34 if any(labels) else 0.06)


def ladder(
    rungs: Mapping[int, Sequence[tuple[float, Score]]], students: Mapping[int, Score]
) -> bytes:
    """Draw each teacher's score against its steps, and its student's as a level across them."""

    def draw(axes: Axes) -> None:
        for run, points in rungs.items():
            steps, scores = zip(*points, strict=True)
            low, high = zip(*(score.bounds for score in scores), strict=True)
            axes.plot(steps, [score.value for score in scores], "o--", color=colour(run))
            axes.vlines(steps, low, high, color=colour(run), linewidth=1)
        for run, score in students.items():
            axes.axhline(score.value, color=colour(run))
            axes.axhspan(*score.bounds, color=colour(run), alpha=0.18, linewidth=0)
        ticks = sorted({steps for points in rungs.values() for steps, _ in points})
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()

    return _svg(draw)


def _svg(draw: Callable[[Axes], None], left: float = 0.15) -> bytes:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser's fonts draw the text.
        figure, file = Figure(figsize=_SIZE), io.BytesIO()
        draw(figure.add_axes((left, 0.12, 0.96 - left, 0.8)))
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
