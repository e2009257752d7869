"""Measures of a set of samples. Features are [samples, dimensions]."""

import math

import torch
from torch import Tensor


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the squared Fréchet distance between Gaussians fitted to two sets, as in FID."""
    first, second = first.double(), second.double()
    # With covariances AᵀA and BᵀB, the trace of the root of their product is ‖ABᵀ‖'s nuclear
    # norm. No matrix root is needed, and fewer samples than dimensions do no harm.
    a, b = (
        torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (first, second)
    )
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    return float((first.mean(0) - second.mean(0)).square().sum() + spread)


def within_group_variance(features: Tensor, groups: Tensor) -> float:
    """Return the total variance among a prompt's samples, averaged over the prompts."""
    members = (features[groups == group].double() for group in groups.unique())
    return float(torch.stack([rows.var(0).sum() for rows in members]).nanmean())


def code_entropy(codes: Tensor, vocabulary: int) -> Tensor:
    """Return the entropy of the codes' histogram, in nats. `bincount` would wait for a GPU."""
    codes = codes.flatten()
    counts = codes.new_zeros(vocabulary).index_add_(0, codes, torch.ones_like(codes))
    return torch.special.entr(counts / len(codes)).sum()


def motion(frames: Tensor) -> float:
    """Return the mean squared change from one frame to the next, in [frames, ..., channels]."""
    return float(frames.float().diff(dim=0).square().sum(-1).mean())


def frame_consistency(features: Tensor) -> float:
    """Return the mean cosine between consecutive frames, in [samples, frames, dimensions]."""
    return float(torch.cosine_similarity(features[:, :-1], features[:, 1:], dim=-1).mean())


def frame_kept(codes: Tensor, given: Tensor) -> float:
    """Return the share of the given first frames' codes that the samples begin with."""
    return float((codes[:, : given.shape[1]] == given).double().mean())


def gap_closed(student: float, one_step: float, many_steps: float) -> float:
    """Return the share of the gap from the teacher at one step to many that is closed."""
    return share(one_step - student, one_step - many_steps)


def share(part: float, whole: float) -> float:
    return part / whole if whole > 0 else math.nan
