"""The `plan` command, which prints a run's memory, time, disk and price as tables or JSON."""

import dataclasses
import json
from typing import Any

from trainer.compute.gpus import ASSUMED_UTILISATION, GPU, GPUS
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.compute.recomputation import Recomputation
from trainer.config.deepspeed import resolve_parallel
from trainer.config.settings import Settings
from trainer.engine.budget import Forecast, WorkloadOf, budgeted_plan, recomputed_flops
from trainer.engine.plan import GIB, USABLE_SHARE, Cluster, Plan, alternatives
from trainer.engine.recipe import Recipe
from trainer.io.terminal import console, print_table

_HOUR = 3600


@dataclasses.dataclass(frozen=True, kw_only=True)
class Machines:
    gpus: int
    gpu: GPU = GPUS["H100"]
    # None means the GPU's own memory.
    memory_gib: float | None = None
    gpus_per_node: int = 8
    price_per_gpu_hour: float | None = None


def print_plan(
    recipe: type[Recipe[Any]], settings: Settings, machines: Machines, as_json: bool
) -> None:
    settings = dataclasses.replace(settings, parallel=resolve_parallel(settings))
    device = "cpu" if settings.training.device == "cpu" else "cuda"
    memory = machines.memory_gib or machines.gpu.memory_gib
    cluster = Cluster(machines.gpus, memory, machines.gpus_per_node, device)
    plan, recomputation = budgeted_plan(settings, cluster, recipe.workload)
    forecast = Forecast(settings, plan, machines.gpus, machines.gpu.flops)
    remedies = _remedies(settings, cluster, plan, recipe.workload)
    figures = _figures(forecast, recomputation, machines) | {
        "fits": plan.fits(cluster),
        "total_gib_with": {change: size / GIB for change, size in remedies.items()},
    }
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        _print_step(figures, settings, machines, recomputation.describe(plan.workload.blocks))
        _print_bill(figures, settings, machines)
        _print_fit(figures, memory)


def _figures(
    forecast: Forecast, recomputation: Recomputation, machines: Machines
) -> dict[str, Any]:
    plan, workload, gpus = forecast.plan, forecast.plan.workload, machines.gpus

    def cost(flops: float) -> dict[str, float | None]:
        hours, price = forecast.seconds(flops) / _HOUR, machines.price_per_gpu_hour
        money = None if price is None else price * gpus * hours
        return {"flops": flops, "hours": hours, "gpu_hours": gpus * hours, "price": money}

    def on_one_gpu(flops: float) -> dict[str, float | None]:
        seconds = gpus * forecast.seconds(flops)
        return {"flops": flops, "seconds": seconds, "price": cost(flops)["price"]}

    again = recomputed_flops(workload, recomputation)
    return {
        "gpu": machines.gpu.name,
        "memory_gib": {part: size / GIB for part, size in plan.memory.items()},
        "total_gib": plan.total / GIB,
        "peak_gib": plan.peak / GIB,
        "host_memory_gib": plan.host_memory / GIB,
        "forward_passes": workload.forward_passes,
        "backward_passes": workload.backward_passes,
        "flops_per_step": workload.flops * gpus,
        "recomputed_blocks": recomputation.recomputed(workload.blocks),
        "recomputed_flops_per_step": again and again * gpus,
        **cost(forecast.flops),
        "stages": {
            stage.name: {
                **cost(stage.flops),
                "memory_gib": plan.stage_memory.get(stage.name, stage.memory) / GIB,
                "disk_gb": stage.disk / 1e9,
            }
            for stage in forecast.stages
        },
        "one_sample": {name: on_one_gpu(flops) for name, flops in workload.sample_flops.items()},
        "checkpoint_gb": plan.checkpoint / 1e9,
        "disk_gb": forecast.disk / 1e9,
    }


def _print_step(
    figures: dict[str, Any], settings: Settings, machines: Machines, recomputation: str
) -> None:
    gpus, parts = machines.gpus, {**figures["memory_gib"], "total": figures["total_gib"]}
    print_table(
        [f"Memory of a step on each of {gpus} GPUs, {settings.parallel.sharding}", "GiB"],
        ([part, f"{size:.2f}"] for part, size in parts.items()),
    )
    flops, again = figures["flops_per_step"], figures["recomputed_flops_per_step"]
    extra = f" That adds {again / gpus:.3g} FLOPs on each GPU." if again else ""
    console.print(
        f"Backbone passes per step on each GPU, at most: {figures['forward_passes']} forward, "
        f"{figures['backward_passes']} backward.\n"
        f"FLOPs per step: {flops / gpus:.3g} on each GPU, {flops:.3g} in all, "
        f"without recomputation.\n{recomputation}{extra}"
    )


def _print_bill(figures: dict[str, Any], settings: Settings, machines: Machines) -> None:
    is_priced, gpu = machines.price_per_gpu_hour is not None, machines.gpu.name
    columns = {
        "FLOPs": "{flops:.3g}",
        "Hours": "{hours:,.2f}",
        "GiB per GPU": "{memory_gib:.2f}",
        "GB on disk": "{disk_gb:,.2f}",
        **({"Price": "{price:,.2f}"} if is_priced else {}),
    }
    stages = figures["stages"] | {"whole run": figures | {"memory_gib": figures["peak_gib"]}}
    print_table(
        ["Stage", *columns],
        (
            [name, *(cell.format(**row) for cell in columns.values())]
            for name, row in stages.items()
        ),
    )
    is_fp32 = COMPUTE_DTYPES[settings.training.mixed_precision].itemsize > 2
    proviso = " That is in 16 bits; fp32 is several times slower." if is_fp32 else ""
    console.print(
        f"The whole run: {figures['hours']:,.1f} hours on {machines.gpus} × {gpu}, or "
        f"{figures['gpu_hours']:,.1f} GPU-hours, if their FLOP utilisation is "
        f"{ASSUMED_UTILISATION:.0%}.{proviso}"
    )
    for name, sample in figures["one_sample"].items():
        price = f", at a price of {sample['price']:.2g}" if is_priced else ""
        console.print(f"One clip from the {name}: {sample['seconds']:.3g} s on one {gpu}{price}.")
    console.print(
        f"Host memory for each GPU: {figures['host_memory_gib']:.1f} GiB.\n"
        f"Disk: {figures['checkpoint_gb']:.1f} GB per checkpoint, {figures['disk_gb']:.1f} GB at "
        f"most with experiment.keep_last={settings.experiment.keep_last}."
    )


def _print_fit(figures: dict[str, Any], memory_gib: float) -> None:
    remedies, limit = figures["total_gib_with"], USABLE_SHARE * memory_gib
    usable = f"{limit:.3g} GiB that are usable of {memory_gib:g}"
    if figures["fits"]:
        console.print(f"It fits in the {usable}.")
    elif remedies:
        console.print(f"It does not fit in the {usable}. Each change adds to those above it:")
        print_table(["Change", "GiB"], ([k, f"{size:.2f}"] for k, size in remedies.items()))
    if min([figures["peak_gib"], *remedies.values()]) > limit:
        console.print(
            f"No setting makes it fit in the {usable}: use shorter inputs or larger GPUs."
        )


def _remedies(
    settings: Settings, cluster: Cluster, plan: Plan, workload_of: WorkloadOf
) -> dict[str, int]:
    """Apply the cheapest helpful changes until the run fits. Return the peak memory after each."""
    remedies: dict[str, int] = {}
    while not plan.fits(cluster):
        for change, new_settings, new_cluster in alternatives(settings, cluster, plan.workload):
            candidate, _ = budgeted_plan(new_settings, new_cluster, workload_of)
            if candidate.fits(new_cluster) or candidate.peak < 0.98 * plan.peak:
                settings, cluster, plan = new_settings, new_cluster, candidate
                remedies[change] = plan.peak
                break
        else:
            break
    return remedies
