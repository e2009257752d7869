"""The settings of URSA weights that have no run: describing bare weights, and scoring a student."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.compute.placement import attention_of
from trainer.compute.world import World
from trainer.config.load import model_settings
from trainer.config.schema import DataSource, Text
from trainer.config.settings import (
    KernelSettings,
    LoaderSettings,
    ParallelSettings,
    ScoringSettings,
)
from trainer.data.streams import open_stream
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.scoring.evaluation import Evaluation
from trainer.models.ursa.settings import (
    SAMPLING_FILE,
    SIZE_AND_PROMPT,
    SamplingRecord,
    SamplingSettings,
    ScoreSettings,
    TeacherSettings,
)
from trainer.runs.folder import RunFolder

_TEACHER, _MANY_STEPS = "distill.teacher_ckpt", "distill.teacher_steps"
_STEPS, _MODE, _SCALE = "distill.student_steps", "distill.student_mode", "distill.teacher_cfg_scale"
_IMAGE_MODEL = "evaluation.image_model"
IF_NO_STUDENT = f" If it is no student, give {_MANY_STEPS}=N instead."


@dataclass(frozen=True, kw_only=True)
class _WholeModel:
    training: KernelSettings


@dataclass(frozen=True, kw_only=True)
class _BareWeights(_WholeModel):
    distill: SamplingSettings


@dataclass(frozen=True, kw_only=True)
class _Prompts(ScoreSettings):
    data: DataSource


@dataclass(frozen=True, kw_only=True)
class _PromptLoader:
    caption_field: Text = LoaderSettings.caption_field


@dataclass(frozen=True, kw_only=True)
class _Scoring:
    distill: TeacherSettings
    evaluation: _Prompts
    training: ScoringSettings
    prompt_dataloader: _PromptLoader


def describe(
    checkpoint: URSACheckpoint, overrides: dict[str, str]
) -> tuple[SamplingRecord | None, KernelSettings]:
    """Return the record that the settings give to bare weights, if any, and the kernels."""
    if not checkpoint.has_bare_weights:
        return None, model_settings(_WholeModel, checkpoint.folder, {}, overrides).training
    base = checkpoint.sampling
    settings = model_settings(
        _BareWeights, checkpoint.folder, _keyed(base.as_settings()), overrides
    )
    sampling = settings.distill
    if not sampling.teacher_steps:
        is_whole = _describes_a_student(overrides)
        if not is_whole and any(key.startswith("distill.") for key in overrides):
            raise undescribed(checkpoint, IF_NO_STUDENT)
        return sampling.student_record(
            checkpoint.path.times
        ) if is_whole else None, settings.training
    if overrides.keys() & {_STEPS, _MODE}:
        raise UserError(f"{_MANY_STEPS} is for weights that are no student. Leave it out.")
    is_baked = base.student_mode == "baked" and sampling.teacher_scale == 1
    record = sampling.teacher_record(base.num_inference_steps)
    return replace(record, student_mode="baked" if is_baked else None), settings.training


def undescribed(checkpoint: URSACheckpoint, advice: str = "") -> UserError:
    return UserError(
        f"{checkpoint.other_weights} has no student's {SAMPLING_FILE} beside it. Put that file "
        f"back, or say how it was trained: {_STEPS}=N, and either {_MODE}=baked or {_MODE}=guided "
        f"{_SCALE}=X.{advice}"
    )


def evaluate(model: URSACheckpoint, overrides: dict[str, str], folder: RunFolder) -> Path:
    """Score a student, whose teacher runs at the student's size, or else a teacher alone."""
    is_recorded = model.sampling.is_distilled and not model.has_bare_weights
    is_student = is_recorded or bool(model.other_weights)
    settings = _scoring_settings(model, model.sampling if is_recorded else None, overrides)
    sampling, options, training = settings.distill, settings.evaluation, settings.training
    weights, world = str(model.other_weights or model.name), World.for_run(training)
    teacher = URSACheckpoint(sampling.teacher_ckpt, world.device, weights=sampling.teacher_weights)
    if is_student:
        read = URSACheckpoint(sampling.teacher_ckpt, world.device, weights=weights).weights.read
    loader = LoaderSettings(caption_field=settings.prompt_dataloader.caption_field)
    encoding = teacher.tokenizer.options(sampling.max_prompt_length, sampling.motion_score)
    size = options.max_prompts
    with open_stream(options.data, loader, batch_size=size, epochs=None, **encoding) as stream:
        prompts = teacher.tokenizer.first_prompts(stream)
    record = model.sampling if is_recorded else sampling.student_record(teacher.path.times)
    with attention_of(training, world.device), world.connected(ParallelSettings().timeout):
        evaluation = Evaluation(
            teacher, sampling, record, prompts, options, training, folder, world
        )
        # Only a run knows what it was trained on.
        scores = (
            evaluation.scores(read, "The student") if is_student else evaluation.teacher_scores()
        )
        scores |= {"weights": weights, "held_out": None}
        changes = {"weights": weights, **overrides}
        return world.on_leader(lambda: folder.write_scores("model", scores, changes))


def _scoring_settings(
    student: URSACheckpoint, record: SamplingRecord | None, given: dict[str, str]
) -> _Scoring:
    if not (student.other_weights or record):
        if idle := [key for key in given if key in (_TEACHER, _STEPS, _MODE, _IMAGE_MODEL)]:
            raise UserError(
                f"{idle[0]} does not apply: {student.name} is not a distilled student, and is "
                "scored alone. If it is the teacher, name the student with --weights FILE."
            )
    elif not (student.other_weights or _TEACHER in given):
        raise UserError(f"Name the teacher to compare {student.name} with: {_TEACHER}=MODEL.")
    elif not (record or _describes_a_student(given)):
        raise undescribed(student)
    if "evaluation.data" not in given:
        raise UserError("A model without its run needs prompts: evaluation.data=FILE.")
    name, weights = given.get(_TEACHER, student.name), given.get("distill.teacher_weights")
    values = URSACheckpoint(name, student.device, weights=weights).sampling.as_settings()
    if record:
        described = (_STEPS, _MODE, *_keyed(dict.fromkeys(SIZE_AND_PROMPT)))
        if idle := [key for key in given if key in described]:
            raise UserError(f"{idle[0]} does not apply: {student.sampling_file} records it.")
        # A baked student's record does not say what guidance went into it.
        own = record.as_settings()
        values |= {n: own[n] for n in (own if record.student_mode == "guided" else SIZE_AND_PROMPT)}
    return model_settings(
        _Scoring, student.folder, _keyed(values) | {_TEACHER: student.name}, given
    )


def _describes_a_student(given: dict[str, str]) -> bool:
    return {_STEPS, _MODE} <= given.keys() and (given[_MODE] == "baked" or _SCALE in given)


def _keyed(values: dict[str, Any]) -> dict[str, Any]:
    return {f"distill.{name}": value for name, value in values.items()}
