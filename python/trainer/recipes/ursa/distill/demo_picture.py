"""The picture that a demo ends with: the student beside its teacher, on held-out prompts."""

import numpy as np
from torch import Tensor

from trainer.compute.world import World
from trainer.io.media import write_panels
from trainer.io.terminal import console
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.student import evaluation_of, saved_student
from trainer.runs.saved import SavedRun

_ROWS, _PROMPTS_PER_ROW, _SAMPLES = 6, 2, 2
_ZOOM = 2


def draw_comparison(run: SavedRun[DistillSettings]) -> None:
    """Show the first samples of the evaluation's first prompts, none of them chosen."""
    settings, world = run.settings, World.for_run(run.settings.training)
    if not world.is_leader:
        return
    teacher, steps = open_base(settings, world.device), settings.distill.student_steps
    evaluation = evaluation_of(settings, teacher, run.folder, World(device=world.device))
    student, decoder = (
        evaluation.draw_all(saved_student(run).read),
        teacher.decoder.load(world.device),
    )
    prompts = min(len(evaluation.prompts), _ROWS * _PROMPTS_PER_ROW)
    rows = prompts if prompts % _PROMPTS_PER_ROW else prompts // _PROMPTS_PER_ROW

    def panel(codes: Tensor) -> np.ndarray:
        shown = codes.unflatten(0, (len(evaluation.prompts), -1))[:prompts, :_SAMPLES]
        clips = np.stack([decoder.clip(grid) for grid in shown.flatten(0, 1)])
        return clips.reshape(rows, -1, *clips.shape[1:]).repeat(_ZOOM, 3).repeat(_ZOOM, 4)

    panels = {
        f"teacher, {evaluation.teacher_steps} steps": panel(evaluation.teacher_sets["many_steps"]),
        "teacher, 1 step": panel(evaluation.teacher_sets["one_step"]),
        f"student, {steps} step{'s' * (steps > 1)}": panel(student),
    }
    console.print(f"Picture: {write_panels(run.folder.samples / 'comparison', panels)}")
