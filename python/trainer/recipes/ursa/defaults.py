"""The settings that a model's own `sampling.json` supplies, where the user gives none."""

from contextlib import suppress
from typing import Any

import torch

from trainer.config import schema
from trainer.config.load import read_request
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.models.config_file import read_config
from trainer.models.ursa.checkpoint import SAMPLING_FILE, SamplingRecord, URSACheckpoint
from trainer.runs.checkpoints import saved_steps
from trainer.runs.folder import RunFolder


def stored_record(model: str, weights: str | None) -> SamplingRecord | None:
    """Read a model's record without downloading its weights. The run reports a missing model."""
    path = None
    with suppress(UserError):
        if weights:
            small = locate_model(model, ["*.json", "tokenizer/*", "scheduler/*"])
            path = URSACheckpoint(small, torch.device("cpu"), weights=weights).sampling_file
        else:
            path = locate_model(model, [SAMPLING_FILE]) / SAMPLING_FILE
    return read_config(SamplingRecord, path) if path and path.exists() else None


def as_begun(
    settings: Settings, defaults: dict[str, Any], is_begun: bool = False
) -> dict[str, Any]:
    """Return `defaults`, or for a run that has begun the values that it began with."""
    folder = RunFolder(settings.experiment.folder)
    is_begun = is_begun or bool(saved_steps(folder.checkpoints))
    if not (settings.experiment.resume and is_begun and folder.config.is_file()):
        return defaults
    earlier = schema.flatten(read_request(folder.config).settings(type(settings)))
    return {key: earlier[key] for key in defaults}


def prompt_defaults(
    settings: Settings, section: str, model: str, weights: str | None
) -> dict[str, Any]:
    """Return the defaults that make fine-tuning write prompts as the model is sampled."""
    if not (record := stored_record(model, weights)):
        return {}
    names = ("max_prompt_length", "motion_score")
    return as_begun(settings, {f"{section}.{name}": getattr(record, name) for name in names})
