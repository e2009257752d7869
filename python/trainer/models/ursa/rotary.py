"""Rotary positions over (time, row, column)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.models.ursa.config import HEAD_WIDTH

# Cosines and signed sines, each [length, 1, HEAD_WIDTH] in fp32.
Rotation = tuple[Tensor, Tensor]

_PAIRS = HEAD_WIDTH // 2


def positions(prompt_length: int, grid: Sequence[int], device: torch.device) -> Tensor:
    """[length, 3]. Text advances on all axes; the video's time starts where the text ends."""
    text = torch.arange(prompt_length + 1, device=device)[:, None].expand(-1, 3)
    frames, rows, columns = (torch.arange(size, device=device) for size in grid)
    return torch.cat([text, torch.cartesian_prod(frames + len(text), rows, columns)])


def rotation_table(
    prompt_length: int, grid: Sequence[int], theta: float, device: torch.device
) -> Rotation:
    pairs = torch.arange(_PAIRS, device=device)
    # Frequencies take the three axes in turn; the lowest sixteen are for rows and columns only.
    axes = torch.where(pairs < 48, pairs % 3, 1 + pairs % 2)
    frequencies = theta ** -(pairs.float() / _PAIRS)
    angles = positions(prompt_length, grid, device)[:, None, axes] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn channels j and j + 64 of x, [B, length, heads, HEAD_WIDTH], as a pair."""
    cos, signed_sin = rotation
    return torch.addcmul(x * cos, x.roll(_PAIRS, dims=-1), signed_sin).to(x.dtype)
