"""A linear output layer whose logits need never be whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


class Head(nn.Module):
    """An output layer that runs a loss inside its forward, where FSDP has the weight whole."""

    def __init__(self, width: int, vocabulary: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocabulary, width))

    def forward(
        self,
        hidden: torch.Tensor,
        operation: Callable[..., torch.Tensor] = F.linear,
        *arguments: Any,
        **options: Any,
    ) -> torch.Tensor:
        return operation(hidden, self.weight, *arguments, **options)

    @torch.no_grad()
    def snapshot(self) -> torch.Tensor:
        """Return a whole copy of the weight, for a loss that runs in another network's head."""
        return self(torch.empty(0), lambda _, weight: weight.clone())
