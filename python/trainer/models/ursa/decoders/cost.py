"""What it takes to decode one grid, counted by a pass on the meta device."""

import weakref
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from trainer.models.ursa.config import Grid
from trainer.models.ursa.decoders.blocks import Decoder


class DecodingCost(NamedTuple):
    flops: int
    # Bytes at the peak, with the weights but without the kernels' workspaces.
    memory: int


def decoding_cost(decoder: Decoder, grid: Grid) -> DecodingCost:
    """`decoder` is on the meta device."""
    codes = torch.zeros(1, *grid, dtype=torch.long, device="meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter, _PeakMemory() as memory:
        decoder(codes)
    weights = sum(weight.nbytes for weight in decoder.parameters())
    return DecodingCost(counter.get_total_flops(), weights + memory.peak)


class _PeakMemory(TorchFunctionMode):
    """Follows the total size of the live results of PyTorch's functions."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result
