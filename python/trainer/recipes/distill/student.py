"""A saved student, as ordinary URSA weights."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.recipe import SavedRun
from trainer.models import lora
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.transformer import URSA
from trainer.recipes.distill.settings import DistillSettings

_CPU = torch.device("cpu")


def inputs(teacher: URSACheckpoint) -> dict[str, str]:
    return {"distill.teacher_ckpt": teacher.fingerprint()}


def open_teacher(run: SavedRun[DistillSettings], device: torch.device) -> URSACheckpoint:
    teacher = URSACheckpoint(run.settings.distill.teacher_ckpt, device)
    run.check_inputs(inputs(teacher))
    return teacher


def sampling_record(settings: DistillSettings) -> SamplingRecord:
    dimo = settings.distill
    return SamplingRecord(
        guidance_scale=dimo.student_scale,
        guidance_trunc=dimo.teacher_cfg_trunc,
        num_inference_steps=1,
        negative_prompt=dimo.negative_prompt,
        motion_score=dimo.motion_score,
        num_frames=dimo.num_frames,
        height=dimo.height,
        width=dimo.width,
        max_prompt_length=dimo.max_prompt_length,
        student_mode=dimo.student_mode if dimo.teacher_scale > 1 else "guided",
    )


def reader(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> Callable[[str], Tensor]:
    """Reads the student's weights by upstream's names, in fp32, with any adapter merged."""
    saved, dimo = run.weights("student"), run.settings.distill
    if not dimo.lora_rank:
        return saved.read
    adapted = {name.partition(".adapters.")[0] + ".weight" for name in saved.names()}

    def read(name: str) -> Tensor:
        base = teacher.weights.read(name)
        if name in adapted:
            return lora.merged(name, base, "student", dimo.lora_scale, saved.read)
        return base.to(torch.float32, copy=True)

    return read


def write_state_dicts(run: SavedRun[DistillSettings], folder: Path) -> None:
    teacher = open_teacher(run, _CPU)
    _save(_state_dict(run, teacher), folder / "student.pt")
    if run.settings.training.ema_decay:
        _save(_state_dict(dataclasses.replace(run, ema=True), teacher), folder / "student_ema.pt")
    sampling_record(run.settings).write(folder)


def write_pipeline(run: SavedRun[DistillSettings], folder: Path) -> None:
    teacher = open_teacher(run, _CPU)
    weights = _state_dict(run, teacher)
    teacher.copy_with(weights, folder)
    _save(weights, folder / "student.pt")
    sampling_record(run.settings).write(folder)


def _state_dict(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> dict[str, Tensor]:
    read = reader(run, teacher)
    return {name: read(name) for name in URSA(teacher.config).state_dict()}


def _save(weights: dict[str, Tensor], path: Path) -> None:
    try:
        torch.save(weights, path)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error)) from None
