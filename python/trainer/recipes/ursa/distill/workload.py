"""The sizes of a distillation run's updates and stages, for `plan`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainer.compute.recomputation import Moment, Recomputable, Recomputation
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.budget import budgeted_plan
from trainer.engine.plan import (
    Cluster,
    Stage,
    Workload,
    beside_the_networks,
    more_rounds,
    network_size,
    saving,
)
from trainer.engine.validation import ValidationSchedule
from trainer.models.ursa.config import Grid
from trainer.models.ursa.scoring.evaluation import TEACHER_STAGE, clips_compared
from trainer.models.ursa.scoring.ladder import rungs
from trainer.models.ursa.sizes import (
    Footprint,
    Loss,
    read_decoding_cost,
    read_default_steps,
    read_sizes,
    teacher_predictions,
)
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.base import preview_stages
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.distill.flow import FLOW_STEPS
from trainer.recipes.ursa.distill.networks import blueprints
from trainer.recipes.ursa.distill.noise_levels import NoiseLevels
from trainer.recipes.ursa.distill.settings import DiMOSettings, DistillSettings
from trainer.recipes.ursa.distill.target import Target, spared_by_reuse

_BYTES_PER_STORED_CODE = 4


def distillation_workload(settings: DistillSettings, cluster: Cluster) -> Workload:
    dimo, training = settings.distill.of_updates(), settings.training
    config, strides = read_sizes(dimo.teacher_ckpt)
    grid = strides.grid(dimo.num_frames, dimo.height, dimo.width)
    footprint = Footprint.of(config, grid, dimo.max_prompt_length, training, cluster.device)
    codes = footprint.codes
    batch, rounds = dimo.batch_size_per_gpu, training.gradient_accumulation_steps
    # A sample that is guided and has the KL terms.
    costliest = NoiseLevels(np.ones(1), np.array([dimo.teacher_scale]), anchored=np.array([True]))
    passes = costliest.passes(dimo, slots=[0])
    generator, anchors = _generator_branches(dimo), passes.kd + passes.student_uncond
    bridge, gradients = dimo.bridge_weight > 0, 1 if dimo.lora_rank else 2
    backward = anchors + bridge * (dimo.fake_rounds + generator)
    forward = generator + passes.teacher_cond + passes.teacher_uncond + anchors
    forward += bridge * (dimo.fake_rounds + 1 + (rounds > 1) * generator)
    head_products = 1 + (bridge + passes.kd + passes.kd_uncond) * (2 + gradients)
    head_products += bridge * dimo.fake_rounds * (1 + gradients)

    networks = [
        network_size(
            "shared" if dimo.lora_rank else role,
            network,
            settings.optimizer_student,
            ema_share=(0.5 if dimo.lora_rank else role == "student") * bool(training.ema_decay),
        )
        for role, network in blueprints(config, dimo).items()
    ]
    aux = Loss(
        batch=batch,
        sequences=batch,
        # The shared network has two adapters.
        trained=networks[-1].trained // (2 if dimo.lora_rank else 1),
        trains_all=not dimo.lora_rank,
        accumulates=rounds > 1,
    )
    losses = []
    if bridge:
        # The generator's graph waits while the aux trains, unless accumulation has it recomputed.
        losses += [replace(aux, waiting=batch * generator * (rounds == 1))]
        losses += [replace(aux, sequences=batch * generator, heads=3)]
    if anchors:
        follows = rounds > 1 or bridge
        losses += [replace(aux, sequences=batch * anchors, heads=2, accumulates=follows)]

    def moments(recomputation: Recomputation) -> Iterator[Moment]:
        for loss in losses:
            yield from footprint.around_a_loss(loss, recomputation)

    samples = batch * rounds
    backbone = config.backbone_flops(footprint.length)
    backward_flops = config.backward_flops(footprint.length, not dimo.lora_rank)
    # A student's earlier steps: all of them at most, and half on average.
    earlier = dimo.student_steps - 1
    earlier_flops = earlier / 2 * (generator * backbone + config.head_flops(codes))
    return Workload(
        networks=networks,
        forward_passes=samples * (forward + earlier * generator),
        backward_passes=samples * backward,
        flops=samples * (forward * backbone + backward * backward_flops)
        + samples * head_products * config.head_flops(codes)
        + samples * earlier_flops,
        savings=_savings(settings),
        name="bridge" if bridge else "training",
        stages=[
            *_target_stages(settings, cluster, footprint, grid),
            *_pairing_stages(settings, cluster, footprint, aux),
            *_evaluation_stages(settings, footprint),
            *preview_stages(
                settings,
                cluster,
                dimo.teacher_ckpt,
                grid,
                footprint,
                predictions=dimo.student_steps,
                branches=generator,
                compared=_validations(settings) * clips_compared(_evaluated_prompts(settings)),
            ),
        ],
        sample_flops=_sample_flops(settings.distill, footprint, grid),
        keeps_best=settings.evaluation.every > 0,
        recomputable=Recomputable(
            flops=samples * backward * backbone,
            attention_flops=samples * backward * config.attention_flops(footprint.length),
            moments=moments,
        ),
    )


def _target_stages(
    settings: DistillSettings, cluster: Cluster, footprint: Footprint, grid: Grid
) -> Iterator[Stage]:
    """Plan the pool and the target's fit, less the work that `distill.reuse` spares."""
    dimo = settings.distill
    if not dimo.target_samples:
        return
    spared_samples, spares_fit = spared_by_reuse(dimo)
    samples = dimo.target_samples - spared_samples
    yield Stage(
        name="pool",
        flops=samples * _teacher_flops(dimo, footprint, dimo.pool_steps),
        memory=_teacher_memory(dimo, footprint, dimo.batch_size_per_gpu) if samples else 0,
        disk=dimo.target_samples * footprint.codes * _BYTES_PER_STORED_CODE,
        items=samples or dimo.target_samples,
    )
    fitting = Target(settings.experiment.folder).fitting(settings)
    fit = replace(Denoise.workload_on(grid, fitting, cluster), savings={})
    unexported = schema.changed(settings, {"experiment.export_checkpoints": False})
    plan, _ = budgeted_plan(unexported, cluster, lambda *_: fit)
    fits = not spares_fit
    yield Stage(
        name="target",
        flops=fits * dimo.target_steps * cluster.gpus * fit.flops,
        memory=fits * plan.total,
        disk=fits * plan.checkpoint + fit.export_bytes,
        items=dimo.target_steps,
    )


def _pairing_stages(
    settings: DistillSettings, cluster: Cluster, footprint: Footprint, aux: Loss
) -> Iterator[Stage]:
    dimo, training, config = settings.distill, settings.training, footprint.config
    if not dimo.pairing_steps:
        return
    steps = min(dimo.pairing_steps, training.max_train_steps)
    samples = cluster.gpus * training.gradient_accumulation_steps * dimo.batch_size_per_gpu
    learning = config.denoising_flops(footprint.length, footprint.codes, not dimo.lora_rank)
    each = footprint.sampling_flops(FLOW_STEPS, branches=1) + dimo.student_steps * learning
    each += config.head_flops(footprint.codes)
    loss = replace(aux, accumulates=aux.accumulates or dimo.student_steps > 1)

    def moments(recomputation: Recomputation) -> Iterator[Moment]:
        for moment in footprint.around_a_loss(loss, recomputation):
            yield replace(moment, untrained=("aux",))

    yield Stage(name="pairing", flops=steps * samples * each, moments=moments, steps=steps)


def _evaluation_stages(settings: DistillSettings, footprint: Footprint) -> Iterator[Stage]:
    dimo, options = settings.distill, settings.evaluation
    if not settings.evaluates:
        return
    samples = _evaluated_prompts(settings) * options.samples_per_prompt
    steps = options.teacher_steps or dimo.teacher_steps or read_default_steps(dimo.teacher_ckpt)
    # The reference, and then the ladder.
    costs = [_teacher_flops(dimo, footprint, n) for n in (steps, *{*rungs(steps), steps})]
    alone = _teacher_memory(dimo, footprint, options.batch_size)
    yield Stage(
        name=TEACHER_STAGE,
        flops=samples * sum(costs),
        memory=alone,
        disk=len(costs) * samples * footprint.codes * _BYTES_PER_STORED_CODE,
        items=round(samples * sum(costs) / costs[0]) if options.every else 0,
    )
    sequences = _generator_branches(dimo) * options.batch_size
    # The finished run is scored once more, from its saved weights.
    yield Stage(
        name="evaluation",
        flops=(_validations(settings) + 1) * samples * _student_flops(dimo, footprint),
        memory=alone,
        moments=beside_the_networks(sampling=footprint.in_sampling(sequences))
        if options.every
        else None,
    )
    if options.data and options.holdout:  # The finished run is scored on both.
        held = min(options.max_prompts, options.holdout) * options.samples_per_prompt
        flops = held * (sum(costs) + _student_flops(dimo, footprint))
        yield Stage(name="holdout evaluation", flops=flops, memory=alone)


def _evaluated_prompts(settings: DistillSettings) -> int:
    options = settings.evaluation
    held_out = 0 if options.data else options.holdout
    return min(options.max_prompts, held_out or options.max_prompts)


def _validations(settings: DistillSettings) -> int:
    schedule = ValidationSchedule.throughout(settings.evaluation.every)
    return schedule.count(settings.training.max_train_steps)


def _sample_flops(dimo: DiMOSettings, footprint: Footprint, grid: Grid) -> dict[str, float]:
    decoding = read_decoding_cost(dimo.teacher_ckpt, grid)
    pixels = decoding.flops if decoding else 0
    return {
        "teacher": _teacher_flops(dimo, footprint) + pixels,
        "student": _student_flops(dimo, footprint) + pixels,
    }


def _teacher_flops(dimo: DiMOSettings, footprint: Footprint, steps: int | None = None) -> int:
    """Count the work of one sample, as if every step were guided."""
    steps = steps or dimo.teacher_steps or read_default_steps(dimo.teacher_ckpt)
    return footprint.sampling_flops(teacher_predictions(steps), 1 + (dimo.teacher_scale > 1))


def _student_flops(dimo: DiMOSettings, footprint: Footprint) -> int:
    return footprint.sampling_flops(dimo.student_steps, _generator_branches(dimo))


def _teacher_memory(dimo: DiMOSettings, footprint: Footprint, batch: int) -> int:
    """Return the memory for sampling with a whole teacher, in bf16 on a GPU."""
    width = 2 if footprint.device == "cuda" else 4
    weights = sum(parameter.numel() for parameter in URSA(footprint.config).parameters())
    sequences = batch * (1 + (dimo.teacher_scale > 1))
    return width * weights + replace(footprint, width=width).in_sampling(sequences)


def _generator_branches(dimo: DiMOSettings) -> int:
    return 1 + (dimo.student_scale != 1)


def _savings(settings: DistillSettings) -> dict[str, Settings]:
    dimo = settings.distill
    with_lora = {} if dimo.lora_rank else saving(settings, {"distill.lora_rank": 64})
    return more_rounds(settings, dimo.batch_size_per_gpu, "distill.batch_size_per_gpu") | with_lora
