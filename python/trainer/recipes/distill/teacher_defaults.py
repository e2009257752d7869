"""The settings that a teacher's own `sampling.json` supplies, where the user gives none."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainer.config.load import read_request
from trainer.engine.checkpoints import saved_steps
from trainer.engine.run_folder import RunFolder
from trainer.errors import UserError
from trainer.io.hub import locate_model
from trainer.models.config_file import read_config
from trainer.models.ursa.checkpoint import SAMPLING_FILE, SamplingRecord, URSACheckpoint
from trainer.recipes.distill.settings import DiMOSettings, DistillSettings
from trainer.recipes.distill.target import Target

SAME_NAME = (
    "num_frames",
    "height",
    "width",
    "max_prompt_length",
    "negative_prompt",
    "motion_score",
)


def teacher_defaults(settings: DistillSettings) -> dict[str, Any]:
    """By dotted key. A run that has begun keeps the values that it began with."""
    if not (path := _sampling_file(settings.distill)):
        return {}
    values = settings_of(read_config(SamplingRecord, path))
    folder = RunFolder(settings.experiment.folder)
    has_begun = saved_steps(folder.checkpoints) or Target(folder.path).is_begun
    if settings.experiment.resume and has_begun and folder.config.is_file():
        earlier = read_request(folder.config).settings(DistillSettings).distill
        values = {name: getattr(earlier, name) for name in values}
    return {f"distill.{name}": value for name, value in values.items()}


def settings_of(record: SamplingRecord) -> dict[str, Any]:
    """By their names in `distill`. Steps need no default, since null means the teacher's."""
    values = {name: getattr(record, name) for name in SAME_NAME}
    if record.guidance_scale <= 1 or not record.guidance_trunc:
        return values | {"teacher_cfg_scale": 1.0}
    return values | {
        "teacher_cfg_scale": record.guidance_scale,
        "teacher_cfg_trunc": min(1.0, record.guidance_trunc),
    }


def _sampling_file(dimo: DiMOSettings) -> Path | None:
    """The teacher's weights are not downloaded, and if it is missing, the run says so later."""
    with suppress(UserError):
        if dimo.teacher_weights:
            small = locate_model(dimo.teacher_ckpt, ["*.json", "tokenizer/*", "scheduler/*"])
            cpu = torch.device("cpu")
            return URSACheckpoint(small, cpu, weights=dimo.teacher_weights).sampling_file
        path = locate_model(dimo.teacher_ckpt, [SAMPLING_FILE]) / SAMPLING_FILE
        return path if path.exists() else None
    return None
