"""Running a model up to its output layer, which the losses then apply a chunk at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Keeps the width a multiple of 8, which fast matmuls need.
_BIAS_COLUMNS = 8


def final_states(model: Any, input_ids: Tensor, position_ids: Tensor | None) -> Tensor:
    """[B, L, H], exactly as the output layer gets them. It makes only one position's logits.

    transformers starts a new document wherever `position_ids` goes back to zero. Without them,
    each row is one document that is padded on the right.
    """
    captured: list[Tensor] = []

    def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][:, :1].detach()

    positions = {} if position_ids is None else {"position_ids": position_ids}
    with model.get_output_embeddings().register_forward_pre_hook(capture):
        model(input_ids=input_ids, use_cache=False, **positions)
    return captured[0]


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its output layer's z: softcap · tanh(scale · z / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def operands(self, model: Any, states: Tensor) -> tuple[Tensor, Tensor]:
        """States and a weight whose product is the logits before the cap."""
        head = model.get_output_embeddings()
        weight = head.weight
        if head.bias is not None:
            states = F.pad(states, (0, _BIAS_COLUMNS), value=1.0)
            weight = torch.cat([weight, F.pad(head.bias[:, None], (0, _BIAS_COLUMNS - 1))], dim=1)
        return states if self.scale == 1 else states * self.scale, weight

    def capped(self, logits: Tensor) -> Tensor:
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits
