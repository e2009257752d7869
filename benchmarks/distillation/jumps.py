"""What corrected jumps are worth: the demo's teacher with them, on its ladder without them."""

from dataclasses import replace
from pathlib import Path

import torch

from trainer.compute.world import World
from trainer.config.load import read_request
from trainer.models.ursa.sampler import Sampler
from trainer.recipes import load_settings
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.student import evaluation_of
from trainer.runs.folder import RunFolder

# Where `run.py` keeps the same samples of the teacher.
OUTPUT = RunFolder(Path("reports/distillation"))


def main() -> None:
    settings = load_settings(read_request("video_demo"))
    teacher = open_base(settings, torch.device("cpu"))
    evaluation = evaluation_of(settings, teacher, OUTPUT, World())
    evaluation.draw_teacher()
    usual = Sampler.of(teacher, teacher.load(), teacher.sampling)
    for steps in (4, 8, 12):
        codes = evaluation.draw_student(replace(usual, steps=steps, corrected_jumps=True))
        comparison, equivalence = evaluation.compare(codes)
        print(f"{steps} corrected steps: {equivalence}, {comparison.kept_in_words()}")
        comparison.print()


if __name__ == "__main__":
    main()
