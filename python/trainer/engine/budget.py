"""Spend spare memory on speed, and forecast a run's time and disk space."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from trainer.compute.gpus import ASSUMED_UTILISATION
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.compute.recomputation import Recomputation
from trainer.compute.world import World, peak_flops
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.engine import Engine
from trainer.engine.plan import GIB, USABLE_SHARE, Cluster, Plan, Stage, Workload, make_plan
from trainer.errors import UserError
from trainer.io.terminal import WorkLeft, log

WorkloadOf = Callable[[Any, Cluster], Workload]

# Attention's share of a block's activations, which are at least eight tensors of its size.
_ATTENTION_SHARE = 1 / 8
_UNREDUCED = "gradients between rounds"


def budgeted_plan(
    settings: Settings, cluster: Cluster, workload_of: WorkloadOf
) -> tuple[Plan, Recomputation]:
    """Return the plan that recomputes as little as the settings and the memory allow."""
    plan, recomputation = _least_recomputation(settings, cluster, workload_of)
    whole_gradient = torch.float32.itemsize * max(n.trained for n in plan.workload.networks)
    holding = plan.with_more(_UNREDUCED, whole_gradient)
    if _reduces_often(settings, cluster) and holding.peak_in_steps <= _budget(settings, cluster):
        return holding, recomputation
    return plan, recomputation


def _least_recomputation(
    settings: Settings, cluster: Cluster, workload_of: WorkloadOf
) -> tuple[Plan, Recomputation]:
    workload, mode = workload_of(settings, cluster), settings.training.activation_checkpointing
    plain = make_plan(settings, cluster, workload)
    if not mode:
        return plain, Recomputation(None)
    plan_with: Callable[[Recomputation], Plan] = partial(make_plan, settings, cluster, workload)
    if not workload.recomputable:
        keeping = schema.changed(settings, {"training.activation_checkpointing": False})
        plan_with = partial(
            _between, plain, make_plan(keeping, cluster, workload_of(keeping, cluster))
        )
    counts = reversed(range(workload.blocks if mode == "auto" else 1))
    choices = [Recomputation(count, workload.can_keep_attention) for count in counts]
    for choice in [Recomputation(None), *choices] if mode == "auto" else choices:
        if (plan := plan_with(choice)).peak_in_steps <= _budget(settings, cluster):
            return plan, choice
    return plain, Recomputation(0)


def _between(plain: Plan, whole: Plan, choice: Recomputation) -> Plan:
    """Estimate a plan by interpolating between recomputing everything and nothing."""
    if choice.whole_blocks is None:
        return whole
    saved = max(0, whole.total - plain.total)
    attention = int(_ATTENTION_SHARE * saved) * choice.keeps_attention
    # `plain` already holds the running block's activations, so the others share the saving.
    per_block = (saved - attention) // max(1, plain.workload.blocks - 1)
    kept = {"attention outputs": attention, "blocks kept whole": choice.whole_blocks * per_block}
    memory = plain.memory | {part: size for part, size in kept.items() if size}
    return dataclasses.replace(plain, memory=memory)


def recomputed_flops(workload: Workload, recomputation: Recomputation) -> float | None:
    """Return the FLOPs that recomputation adds to one GPU's step, if the recipe can tell."""
    if not (share := recomputation.recomputed(workload.blocks) / workload.blocks):
        return 0
    if not (exact := workload.recomputable):
        return None
    return share * (exact.flops - recomputation.keeps_attention * exact.attention_flops)


def budgeted_engine(settings: Settings, world: World, workload_of: WorkloadOf) -> Engine:
    # Ranks that chose differently would wait for each other in different collectives.
    cluster = min(world.gather(cluster_of(world)), key=lambda own: own.memory_gib)
    return Engine(settings, world, *world.on_leader(lambda: _spend(settings, cluster, workload_of)))


def _spend(
    settings: Settings, cluster: Cluster, workload_of: WorkloadOf
) -> tuple[Recomputation | None, bool]:
    """Choose what to recompute, and whether to reduce gradients only in the last micro-batch."""
    training = settings.training
    has_choices = training.activation_checkpointing or _reduces_often(settings, cluster)
    if training.memory_budget_gib and not has_choices:
        log.warning(
            "training.memory_budget_gib applies only with activation_checkpointing, or with "
            "accumulation on several ranks."
        )
    if not (has_choices and _budget(settings, cluster)):
        return None, False
    try:
        plan, recomputation = budgeted_plan(settings, cluster, workload_of)
    except UserError as error:
        log.info(f"No memory budget can apply, so none is spent on speed: {error}")
        return None, False
    holds_gradients = _UNREDUCED in plan.memory
    log.info(
        f"{recomputation.describe(plan.workload.blocks)} "
        f"{'Gradients are reduced in the last round only. ' * holds_gradients}"
        f"That is planned to take {plan.peak_in_steps / GIB:.3g} GiB, of a budget of "
        f"{_budget(settings, cluster) / GIB:.3g} (training.memory_budget_gib)."
    )
    return recomputation, holds_gradients


def cluster_of(world: World) -> Cluster:
    if world.device.type != "cuda":
        return Cluster(world.size, 0, world.ranks_per_node, "cpu")
    memory = torch.cuda.get_device_properties(world.device).total_memory
    return Cluster(world.size, memory / GIB, world.ranks_per_node)


def _budget(settings: Settings, cluster: Cluster) -> int:
    """Return the memory budget in bytes. Without a GPU it is 0, unless the user sets one."""
    usable = USABLE_SHARE * cluster.memory_gib if cluster.device == "cuda" else 0
    return int((settings.training.memory_budget_gib or usable) * GIB)


def _reduces_often(settings: Settings, cluster: Cluster) -> bool:
    return cluster.gpus > 1 and settings.training.gradient_accumulation_steps > 1


@dataclass(frozen=True)
class Forecast:
    """A run's FLOPs and disk space, stage by stage, for `plan` and the time left."""

    settings: Settings
    plan: Plan
    gpus: int
    # Per GPU.
    peak_flops: float

    @cached_property
    def stages(self) -> list[Stage]:
        """Return every stage in order, including the ordinary steps."""
        workload = self.plan.workload
        steps = self.settings.training.max_train_steps - sum(s.steps for s in workload.stages)
        ordinary = Stage(
            name=workload.name,
            flops=steps * self.gpus * workload.flops,
            memory=self.plan.total,
            disk=self.plan.checkpoint * self._most_checkpoints() + workload.export_bytes,
            steps=steps,
        )
        return sorted([*workload.stages, ordinary], key=lambda s: (not s.items, not s.steps))

    @property
    def flops(self) -> float:
        return sum(stage.flops for stage in self.stages)

    @property
    def flops_before_first_step(self) -> float:
        return sum(stage.flops for stage in self.stages if stage.items)

    @property
    def disk(self) -> int:
        return sum(stage.disk for stage in self.stages)

    def seconds(self, flops: float) -> float:
        """Estimate how long all the GPUs together take for `flops`."""
        return flops / (self.gpus * ASSUMED_UTILISATION * self.peak_flops)

    def work_left_in(self, name: str) -> WorkLeft:
        """Return a function from the items left in an early stage to the run's remaining FLOPs."""
        place = [stage.name for stage in self.stages].index(name)
        stage, *later = self.stages[place:]
        return lambda items: stage.flops * items / stage.items + sum(s.flops for s in later)

    def work_left_in_steps(self, steps: float) -> float:
        """Return the run's remaining FLOPs, given the steps left."""
        flops, share = 0.0, steps / self.settings.training.max_train_steps
        for stage in reversed(self.stages):
            if stage.steps:
                flops += stage.flops * min(steps / stage.steps, 1)
                steps = max(steps - stage.steps, 0)
            elif not stage.items:
                flops += stage.flops * share
        return flops

    def _most_checkpoints(self) -> int:
        experiment, steps = self.settings.experiment, self.settings.training.max_train_steps
        workload, interval = self.plan.workload, min(experiment.save_every or steps, steps)
        gap = self.seconds(interval * self.gpus * workload.flops)
        has_interim = 0 < experiment.seconds_between_saves < gap
        # The oldest checkpoint is removed only once the newest is complete.
        kept = experiment.keep_last + 1 if experiment.keep_last else steps
        regular = min(kept, math.ceil(steps / interval))
        return min(regular + workload.keeps_best + has_interim, steps)


def forecast_on(world: World, settings: Settings, workload_of: WorkloadOf) -> Forecast:
    """Forecast a run on the devices that it has been given."""
    plan, _ = budgeted_plan(settings, cluster_of(world), workload_of)
    dtype = COMPUTE_DTYPES[settings.training.mixed_precision]
    return Forecast(settings, plan, world.size, peak_flops(world.device, dtype))
