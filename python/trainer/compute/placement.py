"""Turning a network built on the meta device into a loaded, sharded one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from trainer.compute import attention
from trainer.compute.recomputation import Recomputation
from trainer.compute.tensors import local, local_rows
from trainer.compute.world import World
from trainer.config.settings import (
    InferenceSettings,
    KernelSettings,
    ParallelSettings,
)
from trainer.errors import UserError

# Gives the named parameter's rows, so that no rank reads or holds more than its own.
Weights = Callable[[str, slice], torch.Tensor]
# Shards and loads a network: `Placement.place`.
Place = Callable[[Any, Weights], Any]

COMPUTE_DTYPES = {
    "no": torch.float32,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class Network(Protocol):
    """A module that tells the engine how it is laid out."""

    def blocks(self) -> Sequence[nn.Module]:
        """Return the repeated layers. Each is sharded, checkpointed and compiled on its own."""

    def entries(self) -> Sequence[nn.Module]:
        """Return the modules that a recipe calls, which together hold every parameter."""


N = TypeVar("N", bound=Network)


def ranks_per_shard_group(parallel: ParallelSettings, ranks: int, ranks_per_node: int) -> int:
    """Return how many ranks share one copy of a network."""
    if parallel.sharding == "replicated":
        return 1
    if parallel.sharding != "hybrid":
        return ranks
    size = parallel.shard_size or ranks_per_node
    if ranks % size:
        raise UserError(f"parallel.shard_size={size} must divide the number of ranks, {ranks}.")
    return size


class Placement:
    def __init__(
        self,
        world: World,
        parallel: ParallelSettings,
        training: InferenceSettings,
        recomputation: Recomputation | None = None,
    ) -> None:
        self._recomputation = recomputation or Recomputation(whole_blocks=None)
        self._world, self._parallel, self._training = world, parallel, training
        self._dtype = COMPUTE_DTYPES[training.mixed_precision]
        self._mesh = self._shared_mesh() if world.size > 1 or parallel.cpu_offload else None

    def place(self, network: N, weights: Weights) -> N:
        """Shard a network that is on the meta device, and load its weights.

        Parameters that train stay fp32, and frozen ones take the compute type.
        Buffers must have their values already, and stay whole on every rank. Tied parameters
        must lie in one block or entry.
        """
        assert isinstance(network, nn.Module)
        for parameter in network.parameters():
            if not parameter.requires_grad:
                parameter.data = parameter.data.to(self._dtype)
        blocks, compiled = network.blocks(), self._training.compile
        for index, block in enumerate(blocks):
            # Replacing `forward` keeps parameter names as they are, and stays inside FSDP's hooks.
            block.forward = self._recomputation.wrap(block.forward, index, len(blocks), compiled)
            self._shard(block)
        for entry in network.entries():
            self._wrap_entry(entry)
            self._shard(entry)
        self._allocate(network)
        # Only the rank that holds a bad row of a weight can see it.
        self._world.each(lambda: _fill(network, weights))
        return network

    def _allocate(self, network: nn.Module) -> None:
        """Allocate the parameters, keeping the buffers and ties that `to_empty` would lose."""
        buffers = dict(network.named_buffers(remove_duplicate=False))
        first_names = {parameter: name for name, parameter in network.named_parameters()}
        ties = {
            name: first_names[parameter]
            for name, parameter in network.named_parameters(remove_duplicate=False)
            if name != first_names[parameter]
        }
        network.to_empty(device="cpu" if self._parallel.cpu_offload else self._world.device)
        kept = {name: network.get_parameter(first) for name, first in ties.items()}
        # FSDP brings offloaded parameters to the device, but never buffers.
        moved = {name: buffer.to(self._world.device) for name, buffer in buffers.items()}
        for name, tensor in (kept | moved).items():
            owner, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(owner), attribute, tensor)

    def _wrap_entry(self, entry: nn.Module) -> None:
        # Only networks run under autocast; noise processes and optimisers never do.
        if self._dtype != torch.float32:
            autocast = torch.autocast(self._world.device.type, self._dtype, cache_enabled=False)
            entry.forward = autocast(entry.forward)

    def _shard(self, module: nn.Module) -> None:
        if self._mesh is None:
            return
        pinned = self._world.device.type == "cuda"
        fully_shard(
            module,
            mesh=self._mesh,
            reshard_after_forward=self._parallel.sharding in ("zero3", "hybrid"),
            # Inputs keep their types: angles, guidance scales and loss weights need fp32.
            mp_policy=MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False),
            offload_policy=(
                CPUOffloadPolicy(pinned) if self._parallel.cpu_offload else OffloadPolicy()
            ),
        )

    def _shared_mesh(self) -> DeviceMesh:
        world = self._world
        shards = ranks_per_shard_group(self._parallel, world.size, world.ranks_per_node)
        if shards not in world.meshes:
            world.meshes[shards] = self._make_mesh(shards)
        return world.meshes[shards]

    def _make_mesh(self, shards: int) -> DeviceMesh:
        world = self._world
        if shards == world.size:
            return init_device_mesh(world.device.type, (shards,), mesh_dim_names=("shard",))
        # By hand, because the groups of `init_device_mesh` would not get our timeout.
        ranks = torch.arange(world.size).view(-1, shards)
        groups: list[Any] = [
            dist.new_subgroups_by_enumeration(members.tolist(), self._parallel.timeout)[0]
            for members in (ranks.T, ranks)
        ]
        return DeviceMesh.from_group(
            groups, world.device.type, ranks, mesh_dim_names=("replica", "shard")
        )


def _fill(network: nn.Module, weights: Weights) -> None:
    for name, parameter in network.named_parameters():
        if local(parameter).numel():
            local(parameter).copy_(weights(name, local_rows(parameter)))


def for_inference(
    world: World, training: InferenceSettings, parallel: ParallelSettings | None = None
) -> Placement:
    """Place networks as for training, but with nothing recomputed. By default they are sharded."""
    return Placement(world, parallel or ParallelSettings(sharding="zero3"), training)


def attention_of(kernels: KernelSettings, device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which attention runs on the back ends that the settings prefer."""
    dtype = COMPUTE_DTYPES[kernels.precision_on(device.type)]
    return attention.preferring(kernels.attention, device, dtype)


def reduce_in_backward(network: nn.Module, reduces: bool) -> None:
    """Turn FSDP's gradient sync on or off. When off, each rank accumulates whole gradients."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.set_requires_gradient_sync(reduces, recurse=False)


def release_gathered(network: nn.Module) -> None:
    """Drop weights that a forward pass left gathered, which an update would leave stale."""
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
