"""The settings that a teacher's own `sampling.json` supplies, where the user gives none."""

from typing import Any

from trainer.models.ursa.checkpoint import SamplingRecord
from trainer.recipes.ursa.defaults import as_begun, stored_record
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.target import Target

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
    dimo = settings.distill
    if not (record := stored_record(dimo.teacher_ckpt, dimo.teacher_weights)):
        return {}
    defaults = {f"distill.{name}": value for name, value in settings_of(record).items()}
    return as_begun(settings, defaults, Target(settings.experiment.folder).is_begun)


def settings_of(record: SamplingRecord) -> dict[str, Any]:
    """By their names in `distill`. Steps need no default, since null means the teacher's."""
    values = {name: getattr(record, name) for name in SAME_NAME}
    if record.guidance_scale <= 1 or not record.guidance_trunc:
        return values | {"teacher_cfg_scale": 1.0}
    return values | {
        "teacher_cfg_scale": record.guidance_scale,
        "teacher_cfg_trunc": min(1.0, record.guidance_trunc),
    }
