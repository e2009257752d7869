"""Whether the distance ranks students of the moving shapes' teacher as the pixel judge does.

Each checkpoint of the given runs is a student, so train them with `experiment.keep_last=0`.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from scipy.stats import spearmanr

from trainer.commands.open_model import Choice, open_model
from trainer.compute.world import World
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.student import evaluation_of
from trainer.recipes.ursa.toys.shapes import SUBJECTS, read_clip
from trainer.runs.folder import kept_steps


def measure(folder: Path) -> list[dict[str, float]]:
    """Return the distance, the Fréchet distance and the judge's verdicts for each checkpoint."""
    run = open_model(str(folder), Choice()).run
    teacher = open_base(run.settings, torch.device("cpu"))
    evaluation = evaluation_of(run.settings, teacher, run.folder, World())
    decoder, by_caption = teacher.decoder.load(teacher.device), {s.caption: s for s in SUBJECTS}
    subjects = [by_caption[evaluation.prompts[group]] for group in evaluation.groups]
    rows = []
    for step in kept_steps(run.folder.checkpoints):
        codes = evaluation.draw_all(open_model(str(folder), Choice(step)).model.read)
        readings = [read_clip(decoder.clip(grid)) for grid in codes]
        judged = {
            "flawless": fmean(reading.is_flawless for reading in readings),
            "match": fmean(r.match(s) for r, s in zip(readings, subjects, strict=True)),
        }
        rows.append({"step": step, **evaluation.compare(codes)[0].student, **judged})
        print(folder.name, {name: round(value, 3) for name, value in rows[-1].items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    rows = [row for folder in parser.parse_args().runs for row in measure(folder)]
    print(f"Rank correlation over {len(rows)} students:")
    for score in ("distance", "frechet"):
        for verdict in ("flawless", "match"):
            pairs = [(-row[score], row[verdict]) for row in rows]
            print(f"{score} with {verdict}: {spearmanr(pairs).statistic:.2f}")


if __name__ == "__main__":
    main()
