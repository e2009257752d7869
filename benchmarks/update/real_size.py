"""Whole distillation updates of a config on one device, with random weights and prompts.

It takes the trainer's arguments, and needs only the teacher's sizes:

    python benchmarks/update/real_size.py config=ursa_1.7b_video_1step distill.lora_rank=64
"""

# ruff: noqa: E402
import math
import sys
from dataclasses import replace

from trainer.commands.launch import prefer_expandable_segments

prefer_expandable_segments()

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import profile

from trainer.compute.placement import attention_of
from trainer.compute.world import World
from trainer.config.deepspeed import resolve_parallel
from trainer.config.load import request_from_arguments
from trainer.engine.budget import budgeted_plan, cluster_of
from trainer.engine.engine import Engine
from trainer.engine.plan import GIB
from trainer.io.terminal import print_table, start_logging
from trainer.models.ursa.path import MetricPath, PathConfig
from trainer.models.ursa.sizes import read_sizes
from trainer.models.ursa.transformer import URSA
from trainer.recipes import load_recipe
from trainer.recipes.ursa.distill.settings import DiMOSettings
from trainer.recipes.ursa.distill.update import Distiller, Teacher

# The first update compiles, and has no optimiser state yet.
_UPDATES, _KERNELS_SHOWN = 5, 25
_COLUMNS = {
    "seconds": "step_seconds",
    "FLOP utilisation": "mfu",
    "peak GiB": "peak_memory_gib",
    "student's gradient": "student_grad_norm",
    "aux's gradient": "aux_grad_norm",
}


def random_teacher(dimo: DiMOSettings, device: torch.device) -> Teacher:
    config, strides = read_sizes(dimo.teacher_ckpt)
    shapes = {name: weight.shape for name, weight in URSA(config).named_parameters()}

    def weights(name: str, rows: slice) -> Tensor:
        generator = torch.Generator(device).manual_seed(list(shapes).index(name))
        noise = torch.randn(shapes[name], generator=generator, device=device)
        return (noise.fill_(1) if noise.ndim == 1 else noise.mul_(0.02))[rows]

    codebook = torch.randn(config.lm_head_size, 6, device=device)
    return Teacher(
        config=config,
        weights=weights,
        path=MetricPath(codebook, PathConfig(alpha=1.0, c=5.0, shift=4.0)),
        grid=strides.grid(dimo.num_frames, dimo.height, dimo.width),
        negative_ids=torch.zeros(1, dimo.max_prompt_length, dtype=torch.long),
    )


def print_kernels(profiler: profile, device: torch.device) -> None:
    kind = DeviceType.CUDA if device.type == "cuda" else DeviceType.CPU
    own_time = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    events = [e for e in profiler.key_averages() if e.device_type == kind]
    # An annotation, such as the optimiser's, spans kernels that are counted already.
    times = [(getattr(e, own_time), e.count, e.key) for e in events if not e.is_user_annotation]
    total = sum(microseconds for microseconds, _, _ in times)
    print(f"\nKernels of one update: {total / 1e6:.3f} s")
    for microseconds, calls, name in sorted(times, reverse=True)[:_KERNELS_SHOWN]:
        print(f"{microseconds / total:6.1%} {microseconds / 1e3:9.1f} ms {calls:6} × {name[:100]}")


def main() -> None:
    start_logging()
    torch.manual_seed(0)
    recipe, settings = load_recipe(request_from_arguments(sys.argv[1:]))
    settings = replace(settings, parallel=resolve_parallel(settings))
    dimo, world = settings.distill, World.from_environment(settings.training.device)
    plan, recomputation = budgeted_plan(settings, cluster_of(world), recipe.workload)
    print(recomputation.describe(plan.workload.blocks))
    print(f"Planned: {plan.total / GIB:.1f} GiB, and {plan.workload.flops:.3g} FLOPs per update.")

    alone = bool(settings.parallel.cpu_offload)
    with (
        attention_of(settings.training, world.device),
        world.connected(settings.parallel.timeout, even_alone=alone),
    ):
        engine, teacher = Engine(settings, world, recomputation), random_teacher(dimo, world.device)
        distiller = Distiller(settings, engine, teacher)
        samples = dimo.batch_size_per_gpu * settings.training.gradient_accumulation_steps
        prompt_ids = torch.randint(teacher.config.lm_vocab_size, (samples, dimo.max_prompt_length))

        def update(number: int) -> dict[str, float]:
            engine.meter.start_window()
            engine.meter.start_step()
            # Late in the run, where no warm-up holds back a pass or a rate.
            distiller.update(settings.training.max_train_steps // 2 + number, prompt_ids)
            if world.device.type == "cuda":
                torch.cuda.synchronize()
            return engine.meter.read()

        readings = [update(number) for number in range(_UPDATES)]
        print_table(
            ["update", *_COLUMNS],
            (
                [str(number), *(f"{reading[key]:.4g}" for key in _COLUMNS.values())]
                for number, reading in enumerate(readings, 1)
            ),
        )
        if world.device.type == "cuda":
            print(f"The allocator held at most {torch.cuda.max_memory_reserved() / GIB:.1f} GiB.")
        with profile() as profiler:
            update(_UPDATES)
        print_kernels(profiler, world.device)
    norms = [readings[-1][f"{name}_grad_norm"] for name in engine.learners]
    if not all(0 < norm < math.inf for norm in norms):
        sys.exit(f"The last gradient norms are {norms}: these updates did not train.")


if __name__ == "__main__":
    main()
