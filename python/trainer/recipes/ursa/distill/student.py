"""A saved student, as ordinary URSA weights."""

import dataclasses
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.recipe import SavedRun
from trainer.models import lora
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.distill.sampling import student_record
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.target import Target

TEACHER_SETTING = "distill.teacher_ckpt"
_CPU = torch.device("cpu")


def open_teacher(
    run: SavedRun[DistillSettings], device: torch.device, split_special_tokens: bool = True
) -> URSACheckpoint:
    dimo = run.settings.distill
    teacher = URSACheckpoint(
        dimo.teacher_ckpt,
        device,
        weights=dimo.teacher_weights,
        split_special_tokens=split_special_tokens,
    )
    run.check_inputs(teacher.inputs(TEACHER_SETTING))
    return teacher


def target_inputs(target: URSACheckpoint) -> dict[str, str]:
    return {
        "The run's target folder": target.fingerprint(),
        "The run's target network": content_digest(target.weights),
    }


def reader(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> lora.WholeReader:
    """Reads the student's weights by URSA's names, in fp32, for a sampler at temperature 1."""
    read, temperature = _merged(run, teacher), run.settings.distill.student_temperature
    return lambda name: read(name) / temperature if name == "lm_head.weight" else read(name)


def _merged(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> lora.WholeReader:
    saved, dimo, base = run.weights("student"), run.settings.distill, teacher
    if not dimo.lora_rank:
        return saved.read
    if dimo.target_samples:
        base = Target(run.folder.path).open(teacher.device)
        run.check_inputs(target_inputs(base))
    return lora.merged(base.weights.read, saved.read, saved.names(), dimo.lora_scale)


def write_state_dicts(run: SavedRun[DistillSettings], folder: Path) -> None:
    teacher = open_teacher(run, _CPU)
    save_state_dict(_state_dict(run, teacher), folder / "student.pt")
    if run.settings.training.ema_decay:
        save_state_dict(
            _state_dict(dataclasses.replace(run, ema=True), teacher), folder / "student_ema.pt"
        )
    student_record(run.settings.distill, teacher).write(folder)


def write_pipeline(run: SavedRun[DistillSettings], folder: Path) -> None:
    teacher = open_teacher(run, _CPU)
    weights = _state_dict(run, teacher)
    teacher.copy_with(weights, folder)
    save_state_dict(weights, folder / "student.pt")
    student_record(run.settings.distill, teacher).write(folder)


def _state_dict(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> dict[str, Tensor]:
    read = reader(run, teacher)
    return {name: read(name) for name in URSA(teacher.config).state_dict()}


def save_state_dict(weights: dict[str, Tensor], path: Path) -> None:
    try:
        torch.save(weights, path)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error)) from None
