"""The tutorial's plots of a healthy and a collapsing run of the video demo.

A run that has finished is only read, and one that was stopped is continued.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

SHARED = [
    "config=video_demo",
    "training.device=cpu",
    "experiment.log_every=10",
    "experiment.sample_every=0",
    "evaluation.every=50",
]
RUNS = {
    "healthy": [],
    "collapsing": [
        "distill.reuse={folder}/healthy",
        "distill.pairing_steps=200",
        "training.max_train_steps=400",
        "optimizer_student.params.lr=3e-3",
    ],
}
SCORES = ("eval/gap_closed", "eval/variance_kept", "eval/motion_kept")
TRAINING = ("loss_aux", "student_grad_norm", "code_entropy")

Rows = list[dict[str, float]]


def logged(name: str, folder: Path) -> Rows:
    run = folder / name
    if not (run / "finished").exists():
        own = [argument.format(folder=folder) for argument in RUNS[name]]
        command = [sys.executable, "-m", "trainer", *SHARED, *own, f"experiment.output_dir={run}"]
        subprocess.run(command, check=True)
    lines = (run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def plot(runs: dict[str, Rows], path: Path) -> None:
    figure = Figure(figsize=(11, 5.6), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    for number, (name, rows) in enumerate(runs.items()):
        colour = f"C{number}"
        # Pairing does not train the aux.
        paired = max(row["step"] for row in rows if "loss_aux" not in row)
        for axes, metric in zip(top, SCORES, strict=True):
            axes.plot(*series(rows, metric), color=colour, label=name)
            axes.axvline(
                paired, color=colour, linestyle="--", linewidth=0.8, label="its pairing ends"
            )
        later = [row | {"step": row["step"] - paired} for row in rows if row["step"] > paired]
        for axes, metric in zip(bottom, TRAINING, strict=True):
            axes.plot(*series(later, metric), color=colour)
            axes.set(title=metric, xlabel="updates after pairing")
    for axes, metric in zip(top, SCORES, strict=True):
        axes.axhline(1, color="grey", linestyle=":", label="teacher")
        axes.set(title=metric, xlabel="updates")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(*top[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=100)


def series(rows: Rows, metric: str) -> tuple[list[float], list[float]]:
    rows = [row for row in rows if metric in row]
    return [row["step"] for row in rows], [row[metric] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=Path("experiments"))
    parser.add_argument("--output", type=Path, default=Path("training-curves.png"))
    options = parser.parse_args()
    plot({name: logged(name, options.runs) for name in RUNS}, options.output)


if __name__ == "__main__":
    main()
