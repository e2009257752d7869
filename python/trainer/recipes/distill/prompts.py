"""How distillation reads its prompts, the same in training and in evaluation."""

from typing import Any

from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.prompts import motion_prefix
from trainer.recipes.distill.settings import DistillSettings


def encoding_options(settings: DistillSettings, teacher: URSACheckpoint) -> dict[str, Any]:
    """The stream options that turn a caption into the teacher's prompt ids."""
    dimo = settings.distill
    prefix = motion_prefix(dimo.motion_score)
    return {"prefix": prefix, **teacher.tokenizer.options(dimo.max_prompt_length)}


def training_options(settings: DistillSettings, teacher: URSACheckpoint) -> dict[str, Any]:
    """Those, and the ones that choose and order the training rows."""
    loader = settings.prompt_dataloader
    rows = {"shuffle": loader.shuffles, "holdout": loader.holdout}
    return rows | encoding_options(settings, teacher)
