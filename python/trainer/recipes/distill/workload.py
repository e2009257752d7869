"""The sizes of one distillation update, for `plan`."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.placement import COMPUTE_DTYPES
from trainer.engine.plan import (
    Cluster,
    Stage,
    Workload,
    make_plan,
    more_rounds,
    network_size,
    saving,
)
from trainer.engine.validation import ValidationSchedule
from trainer.models import lora
from trainer.models.ursa.footprint import Footprint, Loss
from trainer.models.ursa.sizes import read_default_steps, read_sizes
from trainer.models.ursa.transformer import URSA
from trainer.recipes.distill.networks import blueprints
from trainer.recipes.distill.noise_levels import NoiseLevels
from trainer.recipes.distill.pairing import most_grids
from trainer.recipes.distill.settings import DiMOSettings, DistillSettings
from trainer.recomputation import Moment, Recomputable, Recomputation

_BYTES_PER_STORED_CODE = 4
_AS_IN_THE_FIT = {"experiment.export_checkpoints": False, "experiment.save_optimizer_state": True}


def distillation_workload(settings: DistillSettings, cluster: Cluster) -> Workload:
    dimo, training = settings.distill.of_updates(), settings.training
    config, strides = read_sizes(dimo.teacher_ckpt)
    codes = math.prod(strides.grid(dimo.num_frames, dimo.height, dimo.width))
    footprint = Footprint(
        config=config,
        length=dimo.max_prompt_length + 1 + codes,
        codes=codes,
        width=COMPUTE_DTYPES[training.mixed_precision].itemsize,
        device=cluster.device,
    )
    batch, rounds = dimo.batch_size_per_gpu, training.gradient_accumulation_steps
    # A sample that is guided and has the KL terms.
    dearest = NoiseLevels(np.ones(1), np.array([dimo.teacher_scale]), anchored=np.array([True]))
    passes = dearest.passes(dimo, slots=[0])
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
        stages=list(_stages(settings, cluster, footprint, aux)),
        keeps_best=settings.evaluation.every > 0,
        recomputable=Recomputable(
            flops=samples * backward * backbone,
            attention_flops=samples * backward * config.attention_flops(footprint.length),
            moments=moments,
        ),
    )


def _stages(
    settings: DistillSettings, cluster: Cluster, footprint: Footprint, aux: Loss
) -> Iterator[Stage]:
    dimo, options, config = settings.distill, settings.evaluation, footprint.config
    backbone, head = config.backbone_flops(footprint.length), config.head_flops(footprint.codes)
    weights = sum(parameter.numel() for parameter in URSA(config).parameters())

    def sampling(name: str, samples: int, batch: int, steps: int | None) -> Stage:
        """By a whole teacher on each GPU, as if every step were guided."""
        steps = steps or dimo.teacher_steps or read_default_steps(dimo.teacher_ckpt)
        branches, width = 1 + (dimo.teacher_scale > 1), 2 if cluster.device == "cuda" else 4
        return Stage(
            name=name,
            flops=samples * max(1, steps - 1) * (branches * backbone + head),
            memory=width * weights + replace(footprint, width=width).in_sampling(branches * batch),
            disk=samples * footprint.codes * _BYTES_PER_STORED_CODE,
        )

    if dimo.target_samples:
        batch = dimo.batch_size_per_gpu
        yield sampling("pool", dimo.target_samples, batch, None)
        fit = _fitting(settings, footprint, aux)
        plan = make_plan(schema.changed(settings, _AS_IN_THE_FIT), cluster, fit)
        flops = dimo.target_steps * cluster.gpus * fit.flops
        yield Stage(
            name="target", flops=flops, memory=plan.total, disk=plan.checkpoint + 4 * weights
        )
    if dimo.pairing_steps:
        yield _pairing(settings, cluster, footprint)
    if settings.evaluates:
        held_out = 0 if options.data else options.holdout
        prompts = min(options.max_prompts, held_out or options.max_prompts)
        samples = prompts * options.samples_per_prompt
        references = sampling("evaluation", 2 * samples, options.batch_size, options.teacher_steps)
        one_step = sampling("evaluation", samples, options.batch_size, 1)
        student = samples * dimo.student_steps * (_generator_branches(dimo) * backbone + head)
        # The finished run is scored once more, from its saved weights.
        schedule = ValidationSchedule.throughout(options.every)
        times = schedule.count(settings.training.max_train_steps) + 1
        flops = references.flops + one_step.flops + times * student
        yield replace(references, flops=flops, disk=references.disk + one_step.disk)


def _pairing(settings: DistillSettings, cluster: Cluster, footprint: Footprint) -> Stage:
    """As if each prompt had as many samples in the pool as an update takes."""
    dimo, training, config = settings.distill, settings.training, footprint.config
    rounds, length = training.gradient_accumulation_steps, footprint.length
    noises = cluster.gpus * rounds * dimo.batch_size_per_gpu
    grids = most_grids(noises, footprint.codes)
    learnt = cluster.gpus * rounds * grids + noises * (dimo.pairing_pull > 0)
    heads = noises * (grids + 1) + learnt * (2 if dimo.lora_rank else 3)
    passes = (1 + (rounds > 1)) * config.backbone_flops(length)
    passes += config.backward_flops(length, not dimo.lora_rank)
    steps = min(dimo.pairing_steps, training.max_train_steps)
    flops = steps * (noises * passes + heads * config.head_flops(footprint.codes))
    return Stage(name="pairing", flops=flops, memory=0, disk=0, steps=steps)


def _fitting(settings: DistillSettings, footprint: Footprint, aux: Loss) -> Workload:
    """A step of the target's fit is a round of the aux, with no other network beside it."""
    dimo, config, network = settings.distill, footprint.config, URSA(footprint.config)
    if dimo.lora_rank:
        lora.add_adapter(network.requires_grad_(False), "target", dimo.lora_rank, 1.0)
    samples = dimo.batch_size_per_gpu * settings.training.gradient_accumulation_steps
    return Workload(
        networks=[network_size("target", network, settings.optimizer_aux, ema_share=0)],
        recomputable=footprint.in_denoising(aux, samples),
        forward_passes=samples,
        backward_passes=samples,
        flops=samples
        * config.denoising_flops(footprint.length, footprint.codes, not dimo.lora_rank),
    )


def _generator_branches(dimo: DiMOSettings) -> int:
    return 1 + (dimo.student_scale != 1)


def _savings(settings: DistillSettings) -> dict[str, Settings]:
    dimo = settings.distill
    with_lora = {} if dimo.lora_rank else saving(settings, {"distill.lora_rank": 64})
    return more_rounds(settings, dimo.batch_size_per_gpu, "distill.batch_size_per_gpu") | with_lora
