"""The sizes of one distillation update, for `plan`."""

import math

from trainer.config.settings import Settings
from trainer.engine.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size, saving
from trainer.models.ursa.footprint import Footprint, read_sizes
from trainer.recipes.distill.networks import blueprints
from trainer.recipes.distill.settings import DiMOSettings, DistillSettings


def distillation_workload(settings: DistillSettings, cluster: Cluster) -> Workload:
    dimo, training = settings.distill, settings.training
    config, strides = read_sizes(dimo.teacher_ckpt)
    codes = math.prod(strides.grid(dimo.num_frames, dimo.height, dimo.width))
    footprint = Footprint(
        config=config,
        length=dimo.max_prompt_length + 1 + codes,
        codes=codes,
        width=COMPUTE_DTYPES[training.mixed_precision].itemsize,
        checkpointing=training.activation_checkpointing,
        device=cluster.device,
    )
    batch, rounds = dimo.batch_size_per_gpu, training.gradient_accumulation_steps
    generator, anchors = _student_branches(dimo)
    forward, backward, head_products = _passes(dimo, recomputes=rounds > 1)

    # The generator's graph waits while the aux trains, unless accumulation has it recomputed.
    waiting = generator if rounds == 1 and dimo.bridge_weight else 0
    moments = [
        footprint.at_loss(batch, graphs=waiting + 1, heads=1, trains_head=not dimo.lora_rank),
        footprint.in_backward(batch, graphs=waiting + 1, branches=1),
    ]
    for branches, heads in ((generator, 3), (anchors, 2)):
        moments += [
            footprint.at_loss(batch, branches, heads, trains_head=not dimo.lora_rank),
            footprint.in_backward(batch, graphs=branches, branches=branches),
        ]

    optimizer, samples = settings.optimizer_student, batch * rounds
    backbone = config.backbone_flops(footprint.length)
    backward_cost = 1 if dimo.lora_rank else 2
    return Workload(
        networks=[
            network_size(
                "shared" if dimo.lora_rank else role,
                network,
                optimizer,
                ema_share=(0.5 if dimo.lora_rank else role == "student") * bool(training.ema_decay),
            )
            for role, network in blueprints(config, dimo).items()
        ],
        transient=max(moments, key=lambda parts: sum(parts.values())),
        forward_passes=samples * forward,
        backward_passes=samples * backward,
        flops=samples * backbone * (forward + backward_cost * backward)
        + samples * head_products * config.head_flops(codes),
        savings=_savings(settings),
    )


def _student_branches(dimo: DiMOSettings) -> tuple[int, int]:
    """How many sequences a sample takes in the generator, and in the KL terms."""
    guided = dimo.student_scale != 1
    uncond = dimo.uncond_weight > 0 or (guided and dimo.lambda_kd > 0)
    return 1 + guided, (dimo.lambda_kd > 0) + uncond


def _passes(dimo: DiMOSettings, recomputes: bool) -> tuple[int, int, int]:
    """Forward passes, backward passes and head products a sample, when nothing is skipped."""
    generator, anchors = _student_branches(dimo)
    bridge = dimo.bridge_weight > 0
    teacher_cond = bridge or dimo.lambda_kd > 0
    teacher = teacher_cond + (dimo.uncond_weight > 0 or (teacher_cond and dimo.teacher_scale != 1))
    forward = (
        generator + teacher + anchors + bridge * (dimo.fake_rounds + 1 + recomputes * generator)
    )
    backward = anchors + bridge * (dimo.fake_rounds + generator)
    gradients = 1 if dimo.lora_rank else 2
    kl_terms = (dimo.lambda_kd > 0) + (dimo.uncond_weight > 0)
    aux_and_bridge = dimo.fake_rounds * (1 + gradients) + 2 + gradients
    return forward, backward, 1 + kl_terms * (2 + gradients) + bridge * aux_and_bridge


def _savings(settings: DistillSettings) -> dict[str, Settings]:
    dimo = settings.distill
    with_lora = {} if dimo.lora_rank else saving(settings, {"distill.lora_rank": 64})
    return more_rounds(settings, dimo.batch_size_per_gpu, "distill.batch_size_per_gpu") | with_lora
