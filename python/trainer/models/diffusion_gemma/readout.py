"""What is read from the denoiser's logits besides a loss, a chunk of tokens at a time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

# 128 tokens of the released vocabulary.
CHUNK_LOGITS = 1 << 25


class Prediction(NamedTuple):
    tokens: Tensor
    entropy: Tensor
    belief: Tensor


def belief(hidden: Tensor, table: Tensor, softcap: float) -> Tensor:
    """softmax(logits) · table. The logits are constants, so only that last table has a gradient."""

    def of_chunk(chunk: Tensor) -> Tensor:
        return _mean_row(_probabilities(chunk, table, softcap), table)

    parts = [checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in _chunks(hidden, table)]
    return torch.cat(parts).view_as(hidden)


def predict(
    hidden: Tensor, table: Tensor, softcap: float, temperature: float, uniform: Tensor
) -> Prediction:
    """Sample the tempered logits, with one number of `uniform` a token."""
    parts = []
    for chunk, draws in zip(
        _chunks(hidden, table), _chunks(uniform[..., None], table), strict=True
    ):
        probabilities = _probabilities(chunk, table, softcap, temperature)
        cumulative = probabilities.cumsum(-1)
        # Rounding leaves the total a little off 1.
        tokens = torch.searchsorted(cumulative, (1 - draws) * cumulative[:, -1:])
        entropy = -torch.xlogy(probabilities, probabilities).sum(-1)
        parts.append((tokens.clamp(max=len(table) - 1), entropy, _mean_row(probabilities, table)))
    tokens, entropy, beliefs = map(torch.cat, zip(*parts, strict=True))
    return Prediction(tokens.view_as(uniform), entropy.view_as(uniform), beliefs.view_as(hidden))


def _chunks(tokens: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return tokens.flatten(0, -2).split(max(1, CHUNK_LOGITS // len(table)))


@torch.no_grad()
def _probabilities(hidden: Tensor, table: Tensor, softcap: float, temperature: float = 1) -> Tensor:
    logits = F.linear(hidden, table).float()
    return logits.div_(softcap).tanh_().mul_(softcap / temperature).softmax(-1)


def _mean_row(probabilities: Tensor, table: Tensor) -> Tensor:
    return (probabilities @ table).float()
