"""A student without a checkpoint: an export, a bare `student.pt`, or a run's `final`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.compute.world import World
from trainer.config.load import Request, literal, nested, parse_overrides
from trainer.engine.recipe import StandaloneModel
from trainer.errors import UserError
from trainer.models.family import SampleRequest
from trainer.models.ursa.checkpoint import SAMPLING_FILE, SamplingRecord, URSACheckpoint
from trainer.models.ursa.generate import write_samples
from trainer.models.ursa.scoring.evaluation import Candidate, evaluate, is_held_out
from trainer.recipes.ursa.distill.sampling import student_record, teacher_record
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.student import save_state_dict
from trainer.recipes.ursa.distill.teacher_defaults import SAME_NAME, settings_of
from trainer.runs.folder import RunFolder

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
_STEPS, _MODE, _SCALE = "distill.student_steps", "distill.student_mode", "distill.teacher_cfg_scale"
_MANY_STEPS = "distill.teacher_steps"
_DESCRIBING = (*_IF_UNRECORDED, _SCALE, "distill.teacher_cfg_trunc", _MANY_STEPS)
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


def export(model: StandaloneModel, folder: Path, arguments: Sequence[str]) -> None:
    checkpoint = URSACheckpoint(model.name, _CPU, weights=model.weights)
    described, stored = _described(model, checkpoint, arguments), checkpoint.weights
    weights = {name: stored.read(name) for name in stored.shapes}
    checkpoint.copy_with(weights, folder)
    if described:
        described.write(folder)
    if (described or checkpoint.sampling).is_distilled:
        save_state_dict(weights, folder / "student.pt")


def sample(model: StandaloneModel, arguments: Sequence[str], request: SampleRequest) -> None:
    device = World.from_environment(request.device).device
    checkpoint = URSACheckpoint(model.name, device, weights=model.weights)
    if stray := [word for word in arguments if "=" not in word]:
        raise UserError(f"{stray[0]!r} is not a setting. A prompt is given as --prompt TEXT.")
    # A student of 2 or 4 steps has a sampler of its own, which the two options do not choose.
    options_suffice = request.guidance and request.steps not in (None, 2, 4) and not arguments
    described = None if options_suffice else _described(model, checkpoint, arguments)
    write_samples(checkpoint, described or checkpoint.sampling, request)


def settings_to_evaluate(model: StandaloneModel, arguments: Sequence[str]) -> DistillSettings:
    """The teacher runs as it records, but on the student's prompts and at the student's size."""
    given = parse_overrides(arguments)
    record = _student_record_of(URSACheckpoint(model.name, _CPU, weights=model.weights))
    _check_arguments(model, record, given)
    teacher = URSACheckpoint(
        given.get(_TEACHER, model.name), _CPU, weights=given.get("distill.teacher_weights")
    )
    values = settings_of(teacher.sampling)
    if record:
        # A baked student's record does not say what guidance went into it.
        names = settings_of(record) if record.student_mode == "guided" else SAME_NAME
        values |= {name: settings_of(record)[name] for name in names}
    return _settings(model, values, given)


def evaluate_model(
    model: StandaloneModel, settings: DistillSettings, folder: RunFolder, world: World
) -> dict[str, Any]:
    dimo, splits = settings.distill, bool(settings.training.split_special_tokens)
    teacher = URSACheckpoint(
        dimo.teacher_ckpt, world.device, weights=dimo.teacher_weights, split_special_tokens=splits
    )
    student = URSACheckpoint(dimo.teacher_ckpt, world.device, weights=model.weights or model.name)
    record = _student_record_of(student) or student_record(dimo, teacher)
    scores = evaluate(settings, teacher, Candidate(student.weights.read, record), folder, world)
    # Only a run knows what it was trained on, and only a checkpoint which rows it held out.
    held_out = None
    if model.weights and Path(model.weights).parent == folder.final:
        held_out = is_held_out(settings, folder, teacher)
    if held_out and not settings.evaluation.data:
        held_out = None
    return scores | {"weights": model.weights or model.name, "held_out": held_out}


def _described(
    model: StandaloneModel, checkpoint: URSACheckpoint, arguments: Sequence[str]
) -> SamplingRecord | None:
    """Return the record that the arguments give to bare weights, or None for any others."""
    given = parse_overrides(arguments)
    if not checkpoint.has_bare_weights:
        if given:
            raise UserError(
                f"{arguments[0]} does not apply to {model.weights or model.name}. Settings "
                f"apply to a run's folder, and to a file of weights that has no {SAMPLING_FILE}."
            )
        return None
    if idle := [key for key in given if key not in _DESCRIBING]:
        raise UserError(
            f"{idle[0]} does not apply to bare weights. These do: {', '.join(_DESCRIBING)}."
        )
    dimo = _settings(model, settings_of(checkpoint.sampling), given).distill
    if not dimo.teacher_steps:
        _require_description(model, given, f" If it is no student, give {_MANY_STEPS}=N instead.")
        return student_record(dimo, checkpoint)
    if given.keys() & {_STEPS, _MODE}:
        raise UserError(f"{_MANY_STEPS} is for weights that are no student. Leave it out.")
    record = teacher_record(dimo, dimo.teacher_steps)
    is_baked = checkpoint.sampling.student_mode == "baked" and dimo.teacher_scale == 1
    return replace(record, student_mode="baked" if is_baked else None)


def _require_description(model: StandaloneModel, given: dict[str, str], more: str = "") -> None:
    needed = {_STEPS, _MODE} if given.get(_MODE) == "baked" else {_STEPS, _MODE, _SCALE}
    if not needed <= given.keys():
        raise UserError(
            f"{model.weights} has no student's {SAMPLING_FILE} beside it. Put that file back, or "
            f"say how it was trained: {_STEPS}=N, and either {_MODE}=baked or {_MODE}=guided "
            f"{_SCALE}=X.{more}"
        )


def _student_record_of(checkpoint: URSACheckpoint) -> SamplingRecord | None:
    record = checkpoint.sampling
    return record if record.is_distilled and not checkpoint.has_bare_weights else None


def _settings(
    model: StandaloneModel, values: dict[str, Any], given: dict[str, str]
) -> DistillSettings:
    """Build a run's settings from `values`, by their names in `distill`, and the user's own."""
    known = {f"distill.{name}": value for name, value in values.items()} | {_TEACHER: model.name}
    known["training.split_special_tokens"] = True
    data = nested(literal(_REQUIRED_OF_A_RUN | known))
    return Request(Path(model.name), data, given).settings(DistillSettings)


def _check_arguments(
    model: StandaloneModel, record: SamplingRecord | None, given: dict[str, str]
) -> None:
    if not (model.weights or record):
        raise UserError(
            f"{model.name} is not a distilled student. If it is the teacher, name the student "
            "with --weights FILE."
        )
    if not model.weights and _TEACHER not in given:
        raise UserError(f"Name the teacher to compare {model.name} with: {_TEACHER}=MODEL.")
    applicable = _APPLICABLE + (() if record else _IF_UNRECORDED)
    if idle := [key for key in given if key not in applicable]:
        raise UserError(
            f"{idle[0]} does not apply to this student without its run. "
            f"These do: {', '.join(applicable)}."
        )
    if _PROMPTS not in given:
        raise UserError(f"A student without its run needs prompts: {_PROMPTS}=FILE.")
    if not record:
        _require_description(model, given)
