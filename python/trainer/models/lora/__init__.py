"""Low-rank adapters that each call chooses by an argument, and merging of any adapter.

There is no "active adapter" to switch. Several graphs through different adapters can be alive
at once, and activation checkpointing recomputes each under the adapter that it first ran with.
peft's LoRA is apart, in `lora.library`, since peft is slow to import.
"""

import math
import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.compute.draws import normal_rows

WholeReader = Callable[[str], Tensor]
# From a weight's name and its value before training, to its value after.
Merger = Callable[[str, Tensor], Tensor]

# What follows a layer's name in those of its adapter's factors: ours, or peft's.
_FACTOR = re.compile(r"\.(adapters\.\w+\.(down|up)|lora_[AB]\.default\.weight)$")


class _Adapter(nn.Module):
    def __init__(self, inputs: int, outputs: int, rank: int, scale: float) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        self.up = nn.Parameter(torch.empty(outputs, rank, device="meta"))
        self.scale = scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(self.scale * F.linear(x, self.down), self.up)


class AdaptableLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.adapters = nn.ModuleDict()

    def forward(self, x: torch.Tensor, adapter: str | None = None) -> torch.Tensor:
        output = F.linear(x, self.weight)
        return output if adapter is None else output + self.adapters[adapter](x)


def add_adapter(network: nn.Module, adapter: str, rank: int, scale: float) -> None:
    """Add an adapter to a network that is still on the meta device."""
    for layer in list(network.modules()):
        if isinstance(layer, AdaptableLinear):
            layer.adapters[adapter] = _Adapter(layer.in_features, layer.out_features, rank, scale)


def adapter_of(name: str) -> str | None:
    """Return the adapter that a parameter belongs to, by its name."""
    return name.partition(".adapters.")[2].partition(".")[0] or None


def initial_rows(seed: int, name: str, shape: torch.Size, rows: slice) -> torch.Tensor:
    """Return rows of a new adapter. Its `up` is zero, so it starts by changing nothing."""
    if name.endswith(".up"):
        return torch.zeros(rows.stop - rows.start, shape[1])
    return normal_rows(seed, name, shape, rows) / math.sqrt(shape[1])


def merge_into(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> None:
    """Add scale · up · down to `weight`: [outputs, inputs], then any kernel dimensions."""
    weight.flatten(1).addmm_(up.flatten(1), down.flatten(1), alpha=scale)


def merger(saved: WholeReader, names: Iterable[str], scale: float) -> Merger:
    """Return a function that applies a learner's saved `names`: an adapter, or whole weights."""
    trained = set(names)
    # Sorted, each layer's down (A) comes before its up (B).
    factors: dict[str, list[str]] = {}
    for name in sorted(filter(_FACTOR.search, trained)):
        factors.setdefault(_FACTOR.sub(".weight", name), []).append(name)

    def merge(name: str, weight: Tensor) -> Tensor:
        if name in factors:
            down, up = map(saved, factors[name])
            merge_into(weight := weight.to(torch.float32, copy=True), down, up, scale)
        return saved(name) if name in trained else weight

    return merge


def merged(
    base: WholeReader, saved: WholeReader, names: Iterable[str], scale: float
) -> WholeReader:
    """Return a reader of a tuned network's weights, in fp32."""
    merge = merger(saved, names, scale)
    return lambda name: merge(name, base(name)).to(torch.float32, copy=True)
