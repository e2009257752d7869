"""Weights that do alone what a network does with its adapter."""

import re
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

WholeReader = Callable[[str], Tensor]
# From a weight's name and its value before training, to its value after.
Merger = Callable[[str, Tensor], Tensor]

# What follows a layer's name in those of its adapter's factors: ours, or peft's.
_FACTOR = re.compile(r"\.(adapters\.\w+\.(down|up)|lora_[AB]\.default\.weight)$")


def merge_into(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> None:
    """`weight` is [outputs, inputs], followed in a convolution by the sides of its kernel."""
    weight.flatten(1).addmm_(up.flatten(1), down.flatten(1), alpha=scale)


def merger(saved: WholeReader, names: Iterable[str], scale: float) -> Merger:
    """`names` are what a learner saved: one adapter, or whole weights."""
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
    """Reads all of a tuned network, in fp32."""
    merge = merger(saved, names, scale)
    return lambda name: merge(name, base(name)).to(torch.float32, copy=True)
