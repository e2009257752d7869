"""The distance between two samplers, prompt by prompt, from their codes alone.

For each prompt, the energy distance compares how far the two samplers' clips lie from each other
with how far each sampler's own lie apart. It is zero on average if they are the same sampler, and
needs only two samples of each. Prompts are independent, so their spread gives a standard error.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

# A clip's layout is its code vectors, averaged over at most so many cells in time, rows and columns.
_CELLS = (4, 8, 8)
# Of the histograms of gaps between unit vectors, which run from 0 to 2.
_BINS = 16
_VALUES_AT_ONCE = 2**22

# By part: [samples, dimensions], with each prompt's samples together.
Features = Mapping[str, Tensor]


class Estimate(NamedTuple):
    value: float
    # The standard error. NaN with a single prompt.
    error: float


def features_of(codes: Tensor, vectors: Tensor) -> dict[str, Tensor]:
    """Describe grids [samples, frames, rows, columns], given the codebook's unit `vectors`."""
    at_once = max(1, _VALUES_AT_ONCE // (codes[0].numel() * vectors.shape[1]))
    chunks = [_describe(vectors[chunk].movedim(-1, 1)) for chunk in codes.split(at_once)]
    return {part: torch.cat([chunk[part] for chunk in chunks]) for part in chunks[0]}


@dataclass(frozen=True)
class Distance:
    """Each part's energy distance, as a share of the mean distance between the two samplers.

    A share is 0 for equal samplers, and approaches 1 when they have nothing in common.
    """

    parts: tuple[str, ...]
    # [parts, prompts]
    energies: Tensor
    spans: Tensor

    @classmethod
    def between(cls, ours: Features, theirs: Features, prompts: int, paired: bool = False) -> Self:
        """Compare two sets. If `paired`, samples in the same place began with the same frames."""
        energies, spans = [], []
        for part in theirs:
            a, b = (side[part].double().unflatten(0, (prompts, -1)) for side in (ours, theirs))
            spans.append(2 * _mean_gap(a, b, without_twins=paired))
            energies.append(spans[-1] - _mean_gap(a, a) - _mean_gap(b, b))
        return cls(tuple(theirs), torch.stack(energies), torch.stack(spans))

    def shares(self, weights: Tensor) -> Tensor:
        """Return each part's share, [parts, ...], under weights [prompts, ...] of the prompts."""
        return (self.energies @ weights / (self.spans @ weights)).nan_to_num()

    def estimates(self) -> dict[str, Estimate]:
        """Return the `distance`, which is the mean of the parts, and then each part."""
        prompts = self.energies.shape[1]
        shares = self.shares(torch.ones(prompts, 1).double())
        # The jackknife, which leaves out each prompt in turn.
        rest = self.shares(1 - torch.eye(prompts).double())
        values, rest = (torch.cat([x.mean(0, keepdim=True), x]) for x in (shares, rest))
        errors = (rest.var(1, correction=0) * (prompts - 1 or math.nan)).sqrt()
        estimates = map(Estimate, values.flatten().tolist(), errors.tolist())
        return dict(zip(("distance", *self.parts), estimates, strict=True))


def _describe(clips: Tensor) -> dict[str, Tensor]:
    """Describe vectors [clips, channels, frames, rows, columns]."""
    cells = F.adaptive_avg_pool3d(clips, tuple(map(min, clips.shape[2:], _CELLS)))
    parts = {"layout": cells.flatten(1)}
    if min(clips.shape[3:]) > 1:
        around = _gaps_to_neighbours(clips, clips)
        others = torch.cat([around[:, :4], around[:, 5:]], dim=1)
        # Blur narrows the gaps to all neighbours. A stray code is far even from its nearest.
        parts["texture"] = _histograms(others, others.amin(1))
    if clips.shape[2] > 1:
        before = _gaps_to_neighbours(clips[:, :, 1:], clips[:, :, :-1])
        # What changes in place is motion or flicker. Only flicker has no source nearby.
        parts["flicker"] = _histograms(before[:, 4], before.amin(1))
    return parts


def _gaps_to_neighbours(clips: Tensor, others: Tensor) -> Tensor:
    """Return each vector's distance to the 3 × 3 around its place, [clips, 9, *grid]."""
    rows, columns = clips.shape[3:]
    # Mirrored, so that no vector at an edge is its own neighbour.
    mode = "reflect" if min(rows, columns) > 1 else "replicate"
    padded = F.pad(others, (1, 1, 1, 1, 0, 0), mode)
    shifted = (padded[..., y : y + rows, x : x + columns] for y in range(3) for x in range(3))
    return torch.stack([(clips - each).square().sum(1).sqrt() for each in shifted], dim=1)


def _histograms(*gaps: Tensor) -> Tensor:
    """Return each clip's histograms as square roots, in which rare gaps count for more."""
    histograms = []
    for each in gaps:
        bins = (each.flatten(1) * (_BINS / 2)).long().clamp(max=_BINS - 1)
        counts = torch.zeros(len(bins), _BINS).scatter_add(1, bins, torch.ones(bins.shape))
        histograms.append((counts / bins.shape[1]).sqrt())
    return torch.cat(histograms, dim=1)


def _mean_gap(a: Tensor, b: Tensor, without_twins: bool = True) -> Tensor:
    """Return each prompt's mean distance between samples [prompts, samples, dimensions]."""
    gaps = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    return gaps[:, ~torch.eye(a.shape[1], dtype=torch.bool)].mean(1) if without_twins else gaps.mean((1, 2))
