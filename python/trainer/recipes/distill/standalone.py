"""A student without a checkpoint: an export, a bare `student.pt`, or a run's `final`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainer.config.load import Request, literal, nested, parse_overrides
from trainer.engine.recipe import StandaloneModel
from trainer.engine.run_folder import RunFolder
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.recipes.distill.evaluation import Candidate, evaluate, is_held_out
from trainer.recipes.distill.sampling import student_record
from trainer.recipes.distill.settings import DistillSettings
from trainer.recipes.distill.student import save_state_dict
from trainer.recipes.distill.teacher_defaults import SAME_NAME, settings_of
from trainer.terminal import log

_CPU = torch.device("cpu")
_TEACHER, _PROMPTS = "distill.teacher_ckpt", "evaluation.data"
_APPLICABLE = (
    _TEACHER,
    *(f"distill.teacher_{name}" for name in ("weights", "steps", "cfg_scale", "cfg_trunc")),
    _PROMPTS,
    *(f"evaluation.{name}" for name in ("max_prompts", "samples_per_prompt", "teacher_steps")),
    *(f"evaluation.{name}" for name in ("batch_size", "image_model")),
    *(f"training.{name}" for name in ("seed", "device", "loss_backend", "compile", "attention")),
    "prompt_dataloader.caption_field",
)
# What a student's sampling.json would have said.
_IF_UNRECORDED = tuple(f"distill.{name}" for name in ("student_steps", "student_mode", *SAME_NAME))
_REQUIRED_OF_A_RUN = {
    "recipe": "distill",
    "distill.prompt_source": "unused",
    "training.max_train_steps": 1,
    "optimizer_student.params.lr": 1,
    "optimizer_aux.params.lr": 1,
}


def final_model(settings: DistillSettings, final: Path, ema: bool) -> StandaloneModel:
    weights = final / ("student_ema.pt" if ema else "student.pt")
    if ema and not weights.exists():
        raise UserError(f"{final} has no {weights.name}: training.ema_decay was 0.")
    return StandaloneModel(settings.distill.teacher_ckpt, str(weights))


def export(model: StandaloneModel, folder: Path) -> None:
    checkpoint = URSACheckpoint(model.name, _CPU, weights=model.weights)
    stored = checkpoint.weights
    weights = {name: stored.read(name) for name in stored.shapes}
    checkpoint.copy_with(weights, folder)
    if checkpoint.sampling.is_distilled:
        save_state_dict(weights, folder / "student.pt")
    if model.weights and not checkpoint.sampling.is_distilled:
        log.warning(
            f"{model.weights} has no student's sampling.json beside it, so the export is sampled "
            "with the teacher's steps and guidance."
        )


def settings_to_evaluate(model: StandaloneModel, arguments: Sequence[str]) -> DistillSettings:
    """The teacher runs as it records, but on the student's prompts and at the student's size."""
    given = parse_overrides(arguments)
    record = URSACheckpoint(model.name, _CPU, weights=model.weights).sampling
    _check_arguments(model, record, given)
    teacher = URSACheckpoint(
        given.get(_TEACHER, model.name), _CPU, weights=given.get("distill.teacher_weights")
    )
    values = settings_of(teacher.sampling)
    if record.is_distilled:
        # A baked student's record does not say what guidance went into it.
        names = settings_of(record) if record.student_mode == "guided" else SAME_NAME
        values |= {name: settings_of(record)[name] for name in names}
    known = {f"distill.{name}": value for name, value in values.items()} | {_TEACHER: model.name}
    known["training.split_special_tokens"] = True
    data = nested(literal(_REQUIRED_OF_A_RUN | known))
    return Request(Path(model.name), data, given).settings(DistillSettings)


def evaluate_model(
    model: StandaloneModel, settings: DistillSettings, folder: RunFolder, world: World
) -> dict[str, Any]:
    dimo, splits = settings.distill, bool(settings.training.split_special_tokens)
    teacher = URSACheckpoint(
        dimo.teacher_ckpt, world.device, weights=dimo.teacher_weights, split_special_tokens=splits
    )
    student = URSACheckpoint(dimo.teacher_ckpt, world.device, weights=model.weights or model.name)
    record = student.sampling
    if not record.is_distilled:
        record = student_record(dimo, teacher)
        log.warning(
            f"{model.weights} has no student's sampling.json beside it, so it runs with "
            f"distill.student_steps={dimo.student_steps} distill.student_mode={dimo.student_mode}."
        )
    scores = evaluate(settings, teacher, Candidate(student.weights.read, record), folder, world)
    # Only a run knows what it was trained on, and only a checkpoint which rows it held out.
    held_out = None
    if model.weights and Path(model.weights).parent == folder.final:
        held_out = is_held_out(settings, folder, teacher)
    if held_out and not settings.evaluation.data:
        held_out = None
    return scores | {"weights": model.weights or model.name, "held_out": held_out}


def _check_arguments(model: StandaloneModel, record: SamplingRecord, given: dict[str, str]) -> None:
    if not (model.weights or record.is_distilled):
        raise UserError(
            f"{model.name} is not a distilled student. If it is the teacher, name the student "
            "with --weights FILE."
        )
    if not model.weights and _TEACHER not in given:
        raise UserError(f"Name the teacher to compare {model.name} with: {_TEACHER}=MODEL.")
    applicable = _APPLICABLE + (() if record.is_distilled else _IF_UNRECORDED)
    if idle := [key for key in given if key not in applicable]:
        raise UserError(
            f"{idle[0]} does not apply to this student without its run. "
            f"These do: {', '.join(applicable)}."
        )
    if _PROMPTS not in given:
        raise UserError(f"A student without its run needs prompts: {_PROMPTS}=FILE.")
