"""Low-rank adapters that are chosen by an argument of each call.

There is no "active adapter" to switch. Several graphs through different adapters can be alive
at once, and activation checkpointing recomputes each under the adapter that it first ran with.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

from trainer.compute.draws import normal_rows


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
    """The adapter that a parameter belongs to, by its name."""
    return name.partition(".adapters.")[2].partition(".")[0] or None


def initial_rows(seed: int, name: str, shape: torch.Size, rows: slice) -> torch.Tensor:
    """A new adapter changes nothing, since its `up` is zero."""
    if name.endswith(".up"):
        return torch.zeros(rows.stop - rows.start, shape[1])
    return normal_rows(seed, name, shape, rows) / math.sqrt(shape[1])
