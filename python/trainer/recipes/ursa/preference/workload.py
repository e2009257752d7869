"""The sizes of a step, for `plan` and for the meter."""

import math

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.io.terminal import Notices
from trainer.models.ursa.config import Grid, TransformerConfig
from trainer.models.ursa.footprint import Footprint, Loss
from trainer.models.ursa.sizes import (
    read_default_steps,
    read_sizes,
    teacher_predictions,
    usual_grid,
)
from trainer.recipes.ursa.preference.networks import blueprints
from trainer.recipes.ursa.preference.settings import PreferenceSettings, TuningSettings
from trainer.recipes.ursa.survey import survey_grids
from trainer.recipes.ursa.workload import preview_stages

# A plan tries many workloads.
_NOTICES = Notices()


def pair_flops(config: TransformerConfig, tuning: TuningSettings, codes: int) -> float:
    """Both clips go through the reference, and through the policy and back."""
    length = tuning.max_prompt_length + 1 + codes
    reference = config.backbone_flops(length) + config.head_flops(codes)
    return 2 * (reference + config.denoising_flops(length, codes, not tuning.lora_rank))


def preference_workload(settings: PreferenceSettings, cluster: Cluster) -> Workload:
    """The reference's pass comes first and keeps nothing, so memory peaks in the policy's."""
    tuning, training = settings.preference, settings.training
    config, _ = read_sizes(tuning.model)
    grid = _planned_grid(settings)
    codes = math.prod(grid)
    footprint = Footprint(
        config=config,
        length=tuning.max_prompt_length + 1 + codes,
        codes=codes,
        width=COMPUTE_DTYPES[training.mixed_precision].itemsize,
        device=cluster.device,
    )
    sizes = [
        network_size(role, network, settings.optimizer, training.ema_decay > 0)
        for role, network in blueprints(config, tuning).distinct().items()
    ]
    batch, rounds = tuning.batch_size_per_gpu, training.gradient_accumulation_steps
    loss = Loss(
        batch=2 * batch,
        sequences=2 * batch,
        trained=sizes[0].trained,
        trains_all=not tuning.lora_rank,
        accumulates=rounds > 1,
    )
    pairs = batch * rounds
    return Workload(
        networks=sizes,
        forward_passes=4 * pairs,
        backward_passes=2 * pairs,
        flops=pairs * pair_flops(config, tuning, codes),
        savings=more_rounds(settings, batch, "preference.batch_size_per_gpu"),
        stages=preview_stages(
            settings,
            cluster,
            tuning.model,
            grid,
            footprint,
            predictions=teacher_predictions(read_default_steps(tuning.model)),
            branches=2,
        ),
        keeps_best=settings.evaluation.every > 0,
        recomputable=footprint.in_denoising(loss, 2 * pairs),
    )


def _planned_grid(settings: PreferenceSettings) -> Grid:
    """Return the data's largest. A run can also be planned before its pairs are encoded."""
    try:
        return survey_grids(settings.preference.data, settings.dataloader).largest
    except FileNotFoundError as error:
        grid = usual_grid(settings.preference.model)
        _NOTICES.warn(f"Planning for {'×'.join(map(str, grid))} codes per clip, since {error}.")
        return grid
