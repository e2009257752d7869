"""The sizes of a step, for `plan`."""

import math

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, network_size
from trainer.io.terminal import Notices
from trainer.models.ursa.config import Grid
from trainer.models.ursa.footprint import Footprint, Loss
from trainer.models.ursa.sizes import (
    read_default_steps,
    read_sizes,
    teacher_predictions,
    usual_grid,
)
from trainer.recipes.ursa.denoise.data import training_grids
from trainer.recipes.ursa.denoise.network import blueprint
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.workload import preview_stages

# A plan tries many workloads.
_NOTICES = Notices()


def denoising_workload(settings: DenoiseSettings, cluster: Cluster) -> Workload:
    objective, training = settings.denoise, settings.training
    config, _ = read_sizes(objective.model)
    grid = _planned_grid(settings)
    codes = math.prod(grid)
    footprint = Footprint(
        config=config,
        length=objective.max_prompt_length + 1 + codes,
        codes=codes,
        width=COMPUTE_DTYPES[training.mixed_precision].itemsize,
        device=cluster.device,
    )
    batch = objective.batch_size_per_gpu
    samples = batch * training.gradient_accumulation_steps
    network = blueprint(config, objective)
    flops = config.denoising_flops(footprint.length, codes, not objective.lora_rank)
    size = network_size("model", network, settings.optimizer, training.ema_decay > 0)
    loss = Loss(
        batch=batch,
        sequences=batch,
        trained=size.trained,
        trains_all=not objective.lora_rank,
        accumulates=samples > batch,
    )
    return Workload(
        networks=[size],
        forward_passes=samples,
        backward_passes=samples,
        flops=samples * flops,
        stages=preview_stages(
            settings,
            cluster,
            objective.model,
            grid,
            footprint,
            predictions=teacher_predictions(read_default_steps(objective.model)),
            branches=1 if objective.baked else 2,
        ),
        keeps_best=settings.evaluation.every > 0,
        recomputable=footprint.in_denoising(loss, samples),
    )


def _planned_grid(settings: DenoiseSettings) -> Grid:
    """Return the data's largest. A run can also be planned before its clips are encoded."""
    model, data = settings.denoise.model, settings.denoise.data
    try:
        return training_grids(settings).largest
    except FileNotFoundError:
        grid = usual_grid(model)
        shape = "×".join(map(str, grid))
        _NOTICES.warn(f"{data} was not found; assuming the model's usual {shape} codes.")
        return grid
