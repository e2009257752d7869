"""The distance between two samplers, prompt by prompt, from their codes alone.

It is the mean of three parts, which each see what the others miss:

- `layout`: what is where. For each prompt, the energy distance asks whether the two samplers' clips
  lie further from each other than each sampler's own do. It sees wrong content and lost variety.
- `texture`: the gaps between neighbouring codes in a frame. It sees blur and stray codes.
- `flicker`: the gaps from one frame to the next. It sees frozen, shuffled and mismatched frames.

The last two are small histograms, whose energy distance would be too noisy at two samples. Their
faults are common to all prompts, so they measure the shift that the prompts have in common.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

# Code vectors are averaged over at most so many cells in time, rows and columns.
_CELLS = (4, 8, 8)
# Of the histograms of gaps between unit vectors, which run from 0 to 2.
_BINS = 16
_VALUES_AT_ONCE, _PROMPTS_AT_ONCE = 2**22, 256
# With fewer, there are no errors.
FEWEST_PROMPTS = 3

# From weights [trials, prompts] of the prompts, to a part's value in each trial.
Share = Callable[[Tensor], Tensor]
# By name: [samples, dimensions], with each prompt's samples together.
Features = Mapping[str, Tensor]


class Estimate(NamedTuple):
    value: float
    # The standard error. NaN with too few prompts.
    error: float


def features_of(codes: Tensor, vectors: Tensor) -> dict[str, Tensor]:
    """Describe grids [samples, frames, rows, columns], given the codebook's unit `vectors`."""
    at_once = max(1, _VALUES_AT_ONCE // (codes[0].numel() * vectors.shape[1]))
    chunks = [_describe(vectors[chunk].movedim(-1, 1)) for chunk in codes.split(at_once)]
    return {part: torch.cat([chunk[part] for chunk in chunks]) for part in chunks[0]}


@dataclass(frozen=True)
class Distance:
    """How far apart two sets of samples are in each part, as a function of the prompts' weights.

    Each part is the share of the gap between two samples, one from each set, that chance does not
    explain. It is 0 on average for equal samplers, and nears 1 for two with nothing in common.
    """

    prompts: int
    parts: Mapping[str, Share]

    @classmethod
    def between(cls, ours: Features, theirs: Features, prompts: int, paired: bool = False) -> Self:
        """Compare two sets. If `paired`, samples in the same place began with the same frames."""

        def sides(name: str) -> tuple[Tensor, Tensor, bool]:
            a, b = (side[name].double().unflatten(0, (prompts, -1)) for side in (ours, theirs))
            return a, b, paired

        # The whole clip's mean sees a wrong subject wherever it stands.
        whole, cells = _energy(*sides("mean")), _energy(*sides("cells"))
        parts: dict[str, Share] = {"layout": lambda weights: (whole(weights) + cells(weights)) / 2}
        for name in ("texture", "flicker"):
            if name in theirs and prompts > 1:  # One prompt has nothing in common with others.
                parts[name] = _shift(*sides(name))
        return cls(prompts, parts)

    def shares(self, weights: Tensor) -> Tensor:
        """Return the parts, [parts, trials], under weights [trials, prompts] of the prompts."""
        return torch.stack([share(weights.double()) for share in self.parts.values()]).nan_to_num()

    def scores(self) -> dict[str, float]:
        """Return the estimates by name, with each one's error as `NAME_error`."""
        return {
            key: figure
            for name, estimate in self.estimates().items()
            for key, figure in zip((name, f"{name}_error"), estimate, strict=True)
        }

    def estimates(self) -> dict[str, Estimate]:
        """Return the `distance`, which is the mean of the parts, and then each part."""
        prompts = self.prompts
        shares = self.shares(torch.ones(1, prompts))
        # The jackknife, which leaves out each prompt in turn.
        left_out = torch.arange(prompts).split(_PROMPTS_AT_ONCE)
        rest = torch.cat([self.shares(1 - F.one_hot(some, prompts)) for some in left_out], dim=1)
        values, rest = (torch.cat([x.mean(0, keepdim=True), x]) for x in (shares, rest))
        errors = (
            rest.var(1, correction=0) * (prompts - 1 if prompts >= FEWEST_PROMPTS else math.nan)
        ).sqrt()
        estimates = map(Estimate, values.flatten().tolist(), errors.tolist())
        return dict(zip(("distance", *self.parts), estimates, strict=True))


def _describe(clips: Tensor) -> dict[str, Tensor]:
    """Describe vectors [clips, channels, frames, rows, columns]."""
    frames, rows, columns = map(min, clips.shape[2:], _CELLS)
    cells = F.adaptive_avg_pool3d(clips, (frames, rows, columns))
    parts = {"mean": clips.mean((2, 3, 4)), "cells": cells.flatten(1)}
    if min(clips.shape[3:]) > 1:
        around = _gaps_to_neighbours(clips, clips)
        others = torch.cat([around[:, :4], around[:, 5:]], dim=1)
        # Blur narrows the gaps to all neighbours. A stray code is far even from its nearest.
        parts["texture"] = _histograms(others, others.amin(1))
    if clips.shape[2] > 1:
        before = _gaps_to_neighbours(clips[:, :, 1:], clips[:, :, :-1])
        # What changes in place is motion or flicker. Only flicker has no source nearby.
        changes = _histograms(before[:, 4], before.amin(1))
        # Frames that are in order differ less from the next than from a much later one.
        near, far = (_change(clips, lag) for lag in (1, (clips.shape[2] + 1) // 2))
        parts["flicker"] = torch.cat([changes, (2 * near / (near + far)).nan_to_num(1)], dim=1)
    return parts


def _gaps_to_neighbours(clips: Tensor, others: Tensor) -> Tensor:
    """Return each vector's distance to the 3 × 3 around its place, [clips, 9, *grid]."""
    rows, columns = clips.shape[3:]
    # Mirrored, so that no vector at an edge is its own neighbour.
    mode = "reflect" if min(rows, columns) > 1 else "replicate"
    padded = F.pad(others, (1, 1, 1, 1, 0, 0), mode)
    shifted = (padded[..., y : y + rows, x : x + columns] for y in range(3) for x in range(3))
    return torch.stack([(clips - each).square().sum(1).sqrt() for each in shifted], dim=1)


def _change(clips: Tensor, lag: int) -> Tensor:
    """Return the mean squared change over so many frames, [clips, 1]."""
    return (clips[:, :, lag:] - clips[:, :, :-lag]).square().flatten(1).mean(1, keepdim=True)


def _histograms(*gaps: Tensor) -> Tensor:
    """Return each clip's histograms as square roots, in which rare gaps count for more."""
    histograms = []
    for each in gaps:
        bins = (each.flatten(1) * (_BINS / 2)).long().clamp(max=_BINS - 1)
        counts = torch.zeros(len(bins), _BINS).scatter_add(1, bins, torch.ones(bins.shape))
        histograms.append((counts / bins.shape[1]).sqrt())
    return torch.cat(histograms, dim=1)


def _energy(a: Tensor, b: Tensor, paired: bool) -> Share:
    """Compare features [prompts, samples, dimensions] by each prompt's energy distance."""
    span = 2 * _gaps(a, b, without_twins=paired).mean(1)
    energy = span - _gaps(a, a).mean(1) - _gaps(b, b).mean(1)
    return lambda weights: weights @ energy / (weights @ span)


def _shift(a: Tensor, b: Tensor, paired: bool) -> Share:
    """Compare features by the part of their difference that all prompts have in common."""
    differences, span = a.mean(1) - b.mean(1), _gaps(a, b, paired).square().mean(1)

    def share(weights: Tensor) -> Tensor:
        # Only products of two prompts' differences count, since their noise is independent.
        own = weights.square() @ differences.square().sum(1)
        products = (weights @ differences).square().sum(1) - own
        pairs = weights.sum(1).square() - weights.square().sum(1)
        return products / pairs / (weights @ span / weights.sum(1))

    return share


def _gaps(a: Tensor, b: Tensor, without_twins: bool = True) -> Tensor:
    """Return the distances within each prompt, [prompts, pairs]. Twins are in the same place."""
    gaps = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    return gaps[:, ~torch.eye(a.shape[1], dtype=torch.bool)] if without_twins else gaps.flatten(1)
