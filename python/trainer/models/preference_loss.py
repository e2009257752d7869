"""The loss of direct preference optimisation (DPO), for any model."""

import torch
from torch.nn import functional as F


def pair_scores(chosen: torch.Tensor, rejected: torch.Tensor) -> dict[str, torch.Tensor]:
    """Score pairs by their rewards: β times the policy's log-likelihood over its reference's."""
    margins = chosen - rejected
    return {"loss": F.softplus(-margins), "accuracy": (margins > 0).float(), "margins": margins}
