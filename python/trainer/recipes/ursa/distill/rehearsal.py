"""When a run is rehearsed, and the miniature of it that the rehearsal trains."""

from trainer.config import schema
from trainer.engine.budget import Forecast
from trainer.engine.recipe import Stages
from trainer.models.ursa.sampler import FEWEST_STEPS_WITH_A_JUMP
from trainer.recipes.ursa.distill.settings import DistillSettings

_LONG_SECONDS = 15 * 60
# The second update is the first to hold the optimiser's state.
_UPDATES = 2
# So many of fp16's first updates may only halve the loss scale.
_FP16_HALVINGS = 16


def is_worth_rehearsing(settings: DistillSettings, forecast: Forecast, stages: Stages) -> bool:
    if stages.is_begun:
        return False
    if settings.distill.rehearse is not None:
        return settings.distill.rehearse
    return forecast.seconds(forecast.flops_before_first_step) > _LONG_SECONDS


def miniature(settings: DistillSettings, ranks: int) -> DistillSettings:
    """Return the same run with a few samples and updates per stage, and so the same memory."""
    dimo, evaluation = settings.distill, settings.evaluation
    updates = _UPDATES + _FP16_HALVINGS * (settings.training.mixed_precision == "fp16")
    pairing = min(dimo.pairing_steps, updates)
    changes = {
        "distill.rehearse": False,
        "distill.reuse": None,
        "distill.teacher_steps": FEWEST_STEPS_WITH_A_JUMP,
        "distill.pool_steps": dimo.pool_steps and FEWEST_STEPS_WITH_A_JUMP,
        "distill.target_samples": min(dimo.target_samples, ranks * dimo.batch_size_per_gpu),
        "distill.target_steps": updates,
        "distill.pairing_steps": pairing,
        "training.max_train_steps": pairing + updates,
        "evaluation.every": evaluation.every and pairing + updates,
        "evaluation.teacher_steps": None,
        "evaluation.max_prompts": 1,
        "evaluation.samples_per_prompt": max(2, evaluation.batch_size),
        # Every update runs every pass, as the plan has it.
        "distill.kd_min_t": 0.0,
        "distill.teacher_cfg_prob": 1.0,
        "distill.teacher_cfg_warmup_steps": 0,
    }
    return schema.changed(settings, changes)
