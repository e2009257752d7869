"""Estimate a run's memory and checkpoint size from the sizes of its networks."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from trainer.compute.placement import COMPUTE_DTYPES, Network, ranks_per_shard_group
from trainer.compute.recomputation import Moment, Recomputable, Recomputation
from trainer.config import schema
from trainer.config.settings import OptimizerSettings, Settings

GIB = 2**30
# The rest goes to the CUDA context, NCCL's buffers and the allocator's fragmentation.
USABLE_SHARE = 0.9
_FP32 = 4


@dataclasses.dataclass(frozen=True)
class Cluster:
    """The GPUs that a run is planned for."""

    gpus: int
    memory_gib: float
    gpus_per_node: int = 8
    # "cpu" describes a run without GPUs, where the losses work in other chunk sizes.
    device: str = "cuda"


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkSize:
    """A network's parameter counts."""

    name: str
    trained: int
    frozen: int
    averaged: int
    optimizer_slots: int
    # What sharding gathers at once: one block, and the larger of the modules around the blocks.
    block: int
    entry: int
    blocks: int


def network_size(
    name: str, network: Network, optimizer: OptimizerSettings, ema_share: float
) -> NetworkSize:
    """Count a network's parameters. `ema_share` of the trained ones have a moving average."""

    def count(module: nn.Module, trained: bool | None = None) -> int:
        return sum(p.numel() for p in module.parameters() if trained in (None, p.requires_grad))

    blocks = {id(p) for block in network.blocks() for p in block.parameters()}
    entries = network.entries()
    trained = sum(count(entry, True) for entry in entries)
    is_sgd = optimizer.target == "torch.optim.SGD"
    return NetworkSize(
        name=name,
        trained=trained,
        frozen=sum(count(entry, False) for entry in entries),
        averaged=round(trained * ema_share),
        optimizer_slots=int(bool(optimizer.params.momentum)) if is_sgd else 2,
        block=max(map(count, network.blocks())),
        entry=max(sum(p.numel() for p in e.parameters() if id(p) not in blocks) for e in entries),
        blocks=len(network.blocks()),
    )


Moments = Callable[[Recomputation], Iterable[Moment]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """Work that a run does besides its ordinary steps, by default spread among them."""

    name: str
    # On all GPUs together.
    flops: float
    # Bytes on each GPU while the run's networks are not there, and its peaks while they are.
    memory: int = 0
    moments: Moments | None = None
    # Bytes that it leaves on disk.
    disk: int = 0
    # If it comes before the first step: how many samples or updates it consists of.
    items: int = 0
    # If it takes the place of the run's first steps: how many.
    steps: int = 0


def beside_the_networks(**transient: int) -> Moments:
    """Describe work between two updates, when no gradient is alive."""
    return lambda _: [Moment(transient, gradients=0, reducing=0)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """The networks, memory and FLOPs of one GPU's most expensive step."""

    networks: list[NetworkSize]
    # Bytes by name, of what is alive at the step's peak besides weights and their gradients.
    transient: dict[str, int] = dataclasses.field(default_factory=dict)
    # Backbone passes over one sample, and FLOPs.
    forward_passes: int
    backward_passes: int
    flops: float
    # Changes that would shrink this workload, by the arguments that make them.
    savings: Mapping[str, Settings] = dataclasses.field(default_factory=dict)
    # Bytes. None stands for the largest network in fp32.
    export: int | None = None
    # What `plan` calls these steps, and the run's other work.
    name: str = "training"
    stages: Sequence[Stage] = ()
    # The FLOPs of one finished sample, by the model that makes it.
    sample_flops: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # Whether the checkpoint of the best step stays, besides the last ones.
    keeps_best: bool = False
    # If given, this replaces `transient`.
    recomputable: Recomputable | None = None
    # Whether a recomputed block can keep its attention. Compiled, it must be one graph for that.
    can_keep_attention: bool = True

    @property
    def blocks(self) -> int:
        return max(network.blocks for network in self.networks)

    @property
    def export_bytes(self) -> int:
        return self.export or _FP32 * max(n.trained + n.frozen for n in self.networks)


def saving(settings: Settings, changes: Mapping[str, Any]) -> dict[str, Settings]:
    """Return an entry for `Workload.savings`: the changed settings, keyed by their arguments."""
    arguments = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
    return {arguments: schema.changed(settings, changes)}


def more_rounds(
    settings: Settings, factor: int, batch_key: str | None = None
) -> dict[str, Settings]:
    """Return the saving that splits a step into `factor` times as many micro-batches."""
    smaller = {batch_key: schema.flatten(settings)[batch_key] // factor} if batch_key else {}
    rounds = factor * settings.training.gradient_accumulation_steps
    changes = smaller | {"training.gradient_accumulation_steps": rounds}
    return saving(settings, changes) if factor > 1 else {}


@dataclasses.dataclass(frozen=True)
class Plan:
    workload: Workload
    memory: dict[str, int]
    host_memory: int
    checkpoint: int
    # Bytes on each GPU, by the name of the stage.
    stage_memory: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def total(self) -> int:
        return sum(self.memory.values())

    @property
    def peak_in_steps(self) -> int:
        """Return the peak memory of the ordinary steps, and of any stage that replaces some."""
        stages = (stage for stage in self.workload.stages if stage.steps)
        return max([self.total, *(self.stage_memory[stage.name] for stage in stages)])

    @property
    def peak(self) -> int:
        return max([self.total, *self.stage_memory.values()])

    def with_more(self, part: str, size: int) -> "Plan":
        """Return the plan with `size` more bytes in every step."""
        stages = {s.name: self.stage_memory[s.name] + size for s in self.workload.stages if s.steps}
        return dataclasses.replace(
            self, memory=self.memory | {part: size}, stage_memory=self.stage_memory | stages
        )

    def fits(self, cluster: Cluster) -> bool:
        return self.peak <= USABLE_SHARE * cluster.memory_gib * GIB


def make_plan(
    settings: Settings,
    cluster: Cluster,
    workload: Workload,
    recomputation: Recomputation | None = None,
) -> Plan:
    """Estimate the peak memory of a step, and that of each other stage."""
    recomputation = recomputation or Recomputation.plain(settings.training)

    def at_peak(moments: Iterable[Moment]) -> Plan:
        plans = (_plan_at(moment, settings, cluster, workload) for moment in moments)
        return max(plans, key=lambda plan: plan.total)

    exact = workload.recomputable
    step = at_peak(exact.moments(recomputation) if exact else [Moment(workload.transient)])
    stage_memory = {
        stage.name: max(stage.memory, at_peak(stage.moments(recomputation)).total)
        if stage.moments
        else stage.memory
        for stage in workload.stages
    }
    return dataclasses.replace(step, stage_memory=stage_memory)


def _plan_at(moment: Moment, settings: Settings, cluster: Cluster, workload: Workload) -> Plan:
    parallel, networks = settings.parallel, workload.networks
    shards = ranks_per_shard_group(parallel, cluster.gpus, min(cluster.gpus, cluster.gpus_per_node))
    width = COMPUTE_DTYPES[settings.training.mixed_precision].itemsize

    stored = {f"{n.name} weights": _FP32 * n.trained + width * n.frozen for n in networks}
    # Each learner drops its gradient when it steps, before the next one's backward pass.
    most = max(n.trained for n in networks)
    stored["gradients"] = _FP32 * (most if moment.gradients is None else moment.gradients)
    training = [n for n in networks if n.name not in moment.untrained]
    stored["optimiser state"] = _FP32 * sum(n.trained * n.optimizer_slots for n in training)
    stored["EMA"] = _FP32 * sum(n.averaged for n in networks)
    stored = {name: size // shards for name, size in stored.items() if size}
    checkpoint = _FP32 * sum(n.trained + n.averaged for n in networks)
    if settings.experiment.save_optimizer_state:
        checkpoint += _FP32 * sum(n.trained * n.optimizer_slots for n in networks)

    memory = {} if parallel.cpu_offload else dict(stored)
    if cluster.gpus > 1 or parallel.cpu_offload:
        reshards = parallel.sharding in ("zero3", "hybrid")
        memory |= _sharding_overhead(networks, width, reshards, moment.reducing)
    host = checkpoint // shards + (sum(stored.values()) if parallel.cpu_offload else 0)
    if settings.experiment.export_checkpoints:
        checkpoint += workload.export_bytes
    return Plan(workload, memory | moment.transient, host, checkpoint)


def _sharding_overhead(
    networks: list[NetworkSize], width: int, reshards: bool, reducing: int | None
) -> dict[str, int]:
    # The module around the blocks, the running block, and the next one being prefetched.
    in_flight = max(n.entry + 2 * n.block for n in networks)
    gathered = in_flight if reshards else sum(n.trained + n.frozen for n in networks)
    # A unit's whole gradient, and its fp32 copy on the way to the other ranks.
    unit = max(min(n.trained, max(n.entry, n.block)) for n in networks)
    buffers = (width + _FP32) * unit if reducing is None else _FP32 * reducing
    return {"gathered weights": width * gathered, "gradient buffers": buffers}


def alternatives(
    settings: Settings, cluster: Cluster, workload: Workload
) -> Iterator[tuple[str, Settings, Cluster]]:
    """Yield single changes that might save memory, those that cost the least time first."""
    training, parallel = settings.training, settings.parallel
    savings: dict[str, Settings] = {}
    if COMPUTE_DTYPES[training.mixed_precision].itemsize > 2:
        savings |= saving(settings, {"training.mixed_precision": "bf16"})
    if parallel.sharding != "zero3":
        sharded = {"parallel.sharding": "zero3", "parallel.shard_size": None}
        savings["parallel.sharding=zero3"] = schema.changed(settings, sharded)
    if not training.activation_checkpointing:
        savings |= saving(settings, {"training.activation_checkpointing": True})
    savings |= workload.savings
    if not parallel.cpu_offload:
        savings |= saving(settings, {"parallel.cpu_offload": True})
    for arguments, smaller in savings.items():
        yield arguments, smaller, cluster
    for gpus in (2 * cluster.gpus, 4 * cluster.gpus):
        yield f"{gpus} GPUs", settings, dataclasses.replace(cluster, gpus=gpus)
