"""The video demo's result, measured in pixels and read by the judge: a table and a GIF."""

from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.compute.world import World
from trainer.io.files import write_json
from trainer.io.media import write_panels
from trainer.io.terminal import console, log
from trainer.models.ursa.scoring import scores
from trainer.models.ursa.scoring.comparison import Comparison, Scores
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.pool import Pool
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.student import evaluation_of, saved_student
from trainer.recipes.ursa.toys.shapes import CELLS, FRAMES, STRIDE, SUBJECTS, Subject, read_clip
from trainer.runs.saved import SavedRun

# [samples, frames, height, width, 3]
Clips = NDArray[np.uint8]

_PROMPTS_SHOWN, _SAMPLES_SHOWN = 6, 4
_ZOOM = 2


def report_on_shapes(run: SavedRun[DistillSettings]) -> None:
    world, dimo = World.for_run(run.settings.training), run.settings.distill
    if not world.is_leader:
        return
    alone = World(device=world.device)
    evaluation = evaluation_of(
        run.settings, open_base(run.settings, world.device), run.folder, alone
    )
    student = saved_student(run)
    codes, teacher = evaluation.draw_all(student.read), student.checkpoint
    captions = [subject.caption for subject in SUBJECTS]
    ids = teacher.tokenizer.encode(captions, dimo.max_prompt_length, dimo.motion_score).tolist()
    known = dict(zip(map(tuple, ids), SUBJECTS, strict=True))
    asked = [tuple(row) for row in evaluation.prompt_ids[evaluation.groups].tolist()]
    if codes.shape[1:] != (FRAMES, CELLS, CELLS) or not known.keys() >= set(asked):
        side = CELLS * STRIDE
        log.warning(f"The judge reads only the demo's captions, at {FRAMES}×{side}×{side}.")
        return

    decoder = teacher.decoder.load(teacher.device)
    sets = {name: evaluation.teacher_sets[name] for name in ("reference", "many_steps", "one_step")}
    sets["student"], given = codes, evaluation.given
    clips = {name: np.stack([decoder.clip(grid) for grid in grids]) for name, grids in sets.items()}
    judged = list(range(len(codes)))
    if given is not None:
        judged = _not_in_pool(given, Pool(run.folder.path))
        log.info(f"{len(judged)} of the {len(given)} given frames begin no clip of the pool.")
        if len(judged) < 2:
            log.warning("That is too few to judge. Raise evaluation.samples_per_prompt.")
            return
    subjects = [known[asked[row]] for row in judged]

    def score(name: str) -> Scores:
        in_pixels = _score(clips[name][judged], clips["reference"][judged], subjects)
        if given is not None:
            in_pixels["frame_kept"] = scores.frame_kept(sets[name][judged], given[judged])
        return in_pixels

    comparison = Comparison(
        teacher=score("many_steps"),
        teacher_at_one_step=score("one_step"),
        student=score("student"),
        student_steps=dimo.student_steps,
    )
    write_json(run.folder.path / "judged.json", comparison.by_score())

    titles = {
        "many_steps": f"teacher, {evaluation.teacher_steps} steps",
        "one_step": "teacher, 1 step",
        "student": f"student, {dimo.student_steps} step{'s' * (dimo.student_steps > 1)}",
    }
    panels = {
        title: _panel(clips[name], len(evaluation.prompt_ids)) for name, title in titles.items()
    }
    picture = write_panels(run.folder.samples / "comparison", panels)
    console.print("In pixels:")
    comparison.print()
    console.print(
        f"{comparison.gap_closed:.0%} of the gap closed, with {comparison.kept_in_words()}.\n"
        f"Picture: {picture}"
    )


def _not_in_pool(given: Tensor, pool: Pool) -> list[int]:
    """Return the given frames that begin no clip of the pool. Captions can share a first frame."""
    seen = set(map(tuple, pool.grids()[:, : CELLS**2].tolist()))
    return [row for row, frame in enumerate(given.flatten(1).tolist()) if tuple(frame) not in seen]


def _score(clips: Clips, reference: Clips, subjects: list[Subject]) -> dict[str, float]:
    pixels, wanted = (torch.from_numpy(part) / 255 for part in (clips, reference))
    groups = torch.tensor([SUBJECTS.index(subject) for subject in subjects])
    readings = [read_clip(clip) for clip in clips]
    return {
        "frechet": scores.frechet_distance(pixels.flatten(1), wanted.flatten(1)),
        "variance": scores.within_group_variance(pixels.flatten(1), groups),
        "motion": fmean(map(scores.motion, pixels)),
        "prompt_match": fmean(r.match(s) for r, s in zip(readings, subjects, strict=True)),
        "flawless": fmean(reading.is_flawless for reading in readings),
    }


def _panel(clips: Clips, prompts: int) -> Clips:
    """Arrange the first samples of the first prompts, with a row for each prompt."""
    rows = clips.reshape(prompts, -1, *clips.shape[1:])[:_PROMPTS_SHOWN, :_SAMPLES_SHOWN]
    return rows.repeat(_ZOOM, axis=3).repeat(_ZOOM, axis=4)
