"""Spending spare memory on recomputing less, and then on reducing gradients less often."""

import dataclasses
from collections.abc import Callable

import torch

from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.engine import Engine
from trainer.engine.plan import GIB, USABLE_SHARE, Cluster, Plan, Workload, make_plan
from trainer.engine.recomputation import Recomputation
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.terminal import log

WorkloadOf = Callable[[Settings, Cluster], Workload]

# Where a recipe does not say: a block holds at least eight tensors as large as this output.
_ATTENTION_SHARE = 1 / 8
_UNREDUCED = "gradients between rounds"


def budgeted_plan(
    settings: Settings, cluster: Cluster, workload_of: WorkloadOf
) -> tuple[Plan, Recomputation]:
    """The least work that the settings and the memory allow, and its plan."""
    plan, recomputation = _least_recomputation(settings, cluster, workload_of)
    whole_gradient = torch.float32.itemsize * max(n.trained for n in plan.workload.networks)
    if _reduces_often(settings, cluster) and plan.total + whole_gradient <= _budget(
        settings, cluster
    ):
        plan = dataclasses.replace(plan, memory=plan.memory | {_UNREDUCED: whole_gradient})
    return plan, recomputation


def _least_recomputation(
    settings: Settings, cluster: Cluster, workload_of: WorkloadOf
) -> tuple[Plan, Recomputation]:
    plan = make_plan(settings, cluster, workload_of(settings, cluster))
    mode, budget = settings.training.activation_checkpointing, _budget(settings, cluster)
    if not mode:
        return plan, Recomputation(None)
    off = {"training.activation_checkpointing": False, "training.memory_budget_gib": None}
    keeping = schema.changed(settings, off)
    whole = make_plan(keeping, cluster, workload_of(keeping, cluster))
    if mode == "auto" and whole.total <= budget:
        return whole, Recomputation(None)

    saved, exact = max(0, whole.total - plan.total), plan.workload.recomputable
    attention = exact.attention_bytes if exact else int(_ATTENTION_SHARE * saved)
    spare = budget - plan.total - attention
    if spare < 0:
        return plan, Recomputation(0)
    # `plan` holds one block whole already, the one at work, so the others share what it saves.
    per_block = max(1, (saved - attention) // max(1, plan.workload.blocks - 1))
    count = min(spare // per_block, plan.workload.blocks - 1) if mode == "auto" else 0
    kept = {"attention outputs": attention, "blocks kept whole": count * per_block}
    memory = plan.memory | {part: size for part, size in kept.items() if size}
    return dataclasses.replace(plan, memory=memory), Recomputation(count, keeps_attention=True)


def recomputed_flops(workload: Workload, recomputation: Recomputation) -> float | None:
    """In one GPU's step, if the recipe can tell."""
    if not (share := recomputation.recomputed(workload.blocks) / workload.blocks):
        return 0
    if not (exact := workload.recomputable):
        return None
    return share * (exact.flops - recomputation.keeps_attention * exact.attention_flops)


def budgeted_engine(settings: Settings, world: World, workload_of: WorkloadOf) -> Engine:
    cluster, training = cluster_of(world), settings.training
    has_choices = training.activation_checkpointing or _reduces_often(settings, cluster)
    if not (has_choices and _budget(settings, cluster)):
        return Engine(settings, world)
    try:
        plan, recomputation = budgeted_plan(settings, cluster, workload_of)
    except UserError as error:
        log.info(f"No memory budget can apply, so none is spent on speed: {error}")
        return Engine(settings, world)
    holds_gradients = _UNREDUCED in plan.memory
    log.info(
        f"{recomputation.describe(plan.workload.blocks)} "
        f"{'Gradients are reduced in the last round only. ' * holds_gradients}"
        f"That is planned to take {plan.total / GIB:.3g} GiB, of a budget of "
        f"{_budget(settings, cluster) / GIB:.3g} (training.memory_budget_gib)."
    )
    return Engine(settings, world, recomputation, holds_gradients)


def cluster_of(world: World) -> Cluster:
    if world.device.type != "cuda":
        return Cluster(world.size, 0, world.ranks_per_node, "cpu")
    memory = torch.cuda.get_device_properties(world.device).total_memory
    return Cluster(world.size, memory / GIB, world.ranks_per_node)


def _budget(settings: Settings, cluster: Cluster) -> int:
    """Bytes. Without a GPU, there is only one that the user gives."""
    usable = USABLE_SHARE * cluster.memory_gib if cluster.device == "cuda" else 0
    return int((settings.training.memory_budget_gib or usable) * GIB)


def _reduces_often(settings: Settings, cluster: Cluster) -> bool:
    return cluster.gpus > 1 and settings.training.gradient_accumulation_steps > 1
