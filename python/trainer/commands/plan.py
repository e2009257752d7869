import dataclasses
import json
from collections.abc import Callable
from typing import Any

from trainer.config.deepspeed import resolve_parallel
from trainer.config.settings import Settings
from trainer.engine.budget import budgeted_plan, recomputed_flops
from trainer.engine.plan import GIB, USABLE_SHARE, Cluster, Plan, alternatives
from trainer.engine.recipe import Recipe
from trainer.terminal import console, print_table

_H100_FLOPS, _UTILISATION = 989e12, 0.4


def print_plan(
    recipe: type[Recipe[Any]],
    settings: Settings,
    gpus: int,
    memory_gib: float,
    gpus_per_node: int,
    as_json: bool,
) -> None:
    settings = dataclasses.replace(settings, parallel=resolve_parallel(settings))
    device = "cpu" if settings.training.device == "cpu" else "cuda"
    cluster = Cluster(gpus, memory_gib, gpus_per_node, device)

    def plan_for(settings: Settings, cluster: Cluster) -> Plan:
        return budgeted_plan(settings, cluster, recipe.workload)[0]

    plan, recomputation = budgeted_plan(settings, cluster, recipe.workload)
    remedies = {} if plan.fits(cluster) else _remedies(settings, cluster, plan, plan_for)
    workload, steps = plan.workload, settings.training.max_train_steps
    disk = plan.checkpoint * _most_checkpoints(settings, workload.keeps_best)
    disk += sum(stage.disk for stage in workload.stages)
    steps -= sum(stage.steps for stage in workload.stages)
    flops = steps * gpus * workload.flops + sum(stage.flops for stage in workload.stages)
    hours = flops / (gpus * _UTILISATION * _H100_FLOPS) / 3600
    again = recomputed_flops(workload, recomputation)
    stages = {
        stage.name: {
            "flops": stage.flops,
            "memory_gib": (stage.memory or plan.total) / GIB,
            "disk_gb": stage.disk / 1e9,
        }
        for stage in workload.stages
    }
    if as_json:
        figures = {
            "memory_gib": {part: size / GIB for part, size in plan.memory.items()},
            "total_gib": plan.total / GIB,
            "fits": plan.fits(cluster),
            "host_memory_gib": plan.host_memory / GIB,
            "forward_passes": plan.workload.forward_passes,
            "backward_passes": plan.workload.backward_passes,
            "flops_per_step": plan.workload.flops * gpus,
            "recomputed_blocks": recomputation.recomputed(workload.blocks),
            "recomputed_flops_per_step": again and again * gpus,
            "flops": flops,
            "h100_hours": hours,
            "stages": stages,
            "checkpoint_gb": plan.checkpoint / 1e9,
            "disk_gb": disk / 1e9,
            "total_gib_with": {change: size / GIB for change, size in remedies.items()},
        }
        print(json.dumps(figures, indent=2))
        return
    parts = {**plan.memory, "total": plan.total}
    print_table(
        [f"Memory on each of {gpus} GPUs, {settings.parallel.sharding}", "GiB"],
        ([part, f"{size / GIB:.2f}"] for part, size in parts.items()),
    )
    if stages:
        rows = (
            [name, f"{stage['flops']:.3g}", f"{stage['memory_gib']:.2f}", f"{stage['disk_gb']:.2f}"]
            for name, stage in stages.items()
        )
        print_table(["Stage", "FLOPs in all", "GiB on each GPU", "GB on disk"], rows)
    extra = f" That adds {again:.3g} FLOPs on each GPU." if again else ""
    console.print(
        f"Backbone passes per step on each GPU, at most: {workload.forward_passes} forward, "
        f"{workload.backward_passes} backward.\n"
        f"FLOPs per step: {workload.flops:.3g} on each GPU, {workload.flops * gpus:.3g} in all, "
        f"without recomputation.\n{recomputation.describe(workload.blocks)}{extra}\n"
        f"The whole run: {flops:.3g} FLOPs, or {hours:,.1f} hours on H100s if their FLOP "
        f"utilisation is {_UTILISATION:.0%}.\n"
        f"Host memory for each GPU: {plan.host_memory / GIB:.1f} GiB.\n"
        f"Disk: {plan.checkpoint / 1e9:.1f} GB per checkpoint, {disk / 1e9:.1f} GB at most with "
        f"experiment.keep_last={settings.experiment.keep_last}."
    )
    usable = f"{USABLE_SHARE * memory_gib:.3g} GiB that are usable of {memory_gib:g}"
    if plan.fits(cluster):
        console.print(f"It fits in the {usable}.")
    elif remedies:
        console.print(f"It does not fit in the {usable}. Each change adds to those above it:")
        print_table(["Change", "GiB"], ([k, f"{size / GIB:.2f}"] for k, size in remedies.items()))
    if min([plan.peak, *remedies.values()]) > USABLE_SHARE * memory_gib * GIB:
        console.print(
            f"No setting makes it fit in the {usable}: use shorter inputs or larger GPUs."
        )


def _most_checkpoints(settings: Settings, keeps_best: bool) -> int:
    experiment, steps = settings.experiment, settings.training.max_train_steps
    if experiment.keep_last:
        # The oldest goes only once the newest is whole.
        return experiment.keep_last + 1 + keeps_best
    return -(-steps // (experiment.save_every or steps))


def _remedies(
    settings: Settings, cluster: Cluster, plan: Plan, plan_for: Callable[[Settings, Cluster], Plan]
) -> dict[str, int]:
    """Take the cheapest change that helps, again and again, until the run fits."""
    remedies: dict[str, int] = {}
    while not plan.fits(cluster):
        for change, new_settings, new_cluster in alternatives(settings, cluster, plan.workload):
            candidate = plan_for(new_settings, new_cluster)
            if candidate.fits(new_cluster) or candidate.peak < 0.98 * plan.peak:
                settings, cluster, plan = new_settings, new_cluster, candidate
                remedies[change] = plan.peak
                break
        else:
            break
    return remedies
