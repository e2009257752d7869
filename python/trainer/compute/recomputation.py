"""Activation checkpointing: choose what the backward pass recomputes instead of storing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from trainer.compute.torch_private import ATTENTION_OPERATORS, allow_graphs
from trainer.config.settings import TrainingSettings

# A block has one graph per network, adapter, batch size and gradient mode. Past torch's limit of
# 8, the rest would run uncompiled.
_MOST_GRAPHS = 64


@dataclass(frozen=True)
class Recomputation:
    # How many of a network's last blocks keep all their activations. None means all blocks.
    whole_blocks: int | None
    # Whether the others keep their attention's output, which is small and expensive.
    keeps_attention: bool = False

    @classmethod
    def plain(cls, training: TrainingSettings) -> "Recomputation":
        """Recompute every block or none, as a run does without a memory budget."""
        return cls(0 if training.activation_checkpointing else None)

    def recomputed(self, blocks: int) -> int:
        """Return how many of a network's blocks are recomputed."""
        return 0 if self.whole_blocks is None else max(0, blocks - self.whole_blocks)

    def describe(self, blocks: int) -> str:
        if not self.recomputed(blocks):
            return "Nothing is recomputed."
        attention = "; attention outputs are kept" if self.keeps_attention else ", with attention"
        return f"{self.recomputed(blocks)} of {blocks} blocks are recomputed{attention}."

    def wrap(
        self, forward: Callable[..., Any], index: int, blocks: int, compiled: bool
    ) -> Callable[..., Any]:
        maybe_compile = compile_block if compiled else lambda function: function
        if index >= self.recomputed(blocks):
            return maybe_compile(forward)
        if not self.keeps_attention:
            return partial(checkpoint, maybe_compile(forward), use_reentrant=False)
        # Compile around the checkpoint, which could not see attention inside a compiled block.
        keep = partial(create_selective_checkpoint_contexts, ATTENTION_OPERATORS)
        return maybe_compile(partial(checkpoint, forward, use_reentrant=False, context_fn=keep))


@dataclass(frozen=True)
class Moment:
    """A point in a step at which memory may peak."""

    # Bytes by name, besides weights and their gradients.
    transient: dict[str, int]
    # How many parameters have a gradient, and how many are being reduced. None is the maximum.
    gradients: int | None = None
    reducing: int | None = None
    # The networks that have not been trained yet, and so have no optimiser state.
    untrained: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Recomputable:
    """A recipe's exact account of how recomputation changes one GPU's FLOPs and memory."""

    # The blocks' forward work in the passes that are differentiated.
    flops: float
    attention_flops: float
    moments: Callable[[Recomputation], Iterable[Moment]]


def compile_block(function: Callable[..., Any]) -> Callable[..., Any]:
    allow_graphs(_MOST_GRAPHS)
    return torch.compile(function)
