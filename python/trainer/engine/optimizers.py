"""From an optimiser's settings to PyTorch's optimisers."""

import dataclasses
from typing import Any

from torch import nn, optim

from trainer.config.settings import OptimizerSettings


def make_optimizers(
    settings: OptimizerSettings, network: Any, parameters: list[nn.Parameter], fused: bool
) -> list[optim.Optimizer]:
    """Between them they hold each parameter once."""
    options = {k: v for k, v in dataclasses.asdict(settings.params).items() if v is not None}

    def without(*names: str) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name not in names}

    match settings.target:
        case "torch.optim.AdamW":
            return [optim.AdamW(parameters, fused=fused, **options)]
        case "torch.optim.Adam":
            return [optim.Adam(parameters, fused=fused, **options)]
        case "torch.optim.SGD":  # Sharded tensors have no fused SGD.
            return [optim.SGD(parameters, fused=False, **options)]

    # Muon is for the layers' matrices. Scaled like this, it takes the same rate as AdamW.
    matrices = {p for block in network.blocks() for p in block.parameters() if p.ndim == 2}
    inner, rest = (
        [p for p in parameters if p in matrices],
        [p for p in parameters if p not in matrices],
    )
    return [
        *(
            [optim.Muon(inner, adjust_lr_fn="match_rms_adamw", **without("betas", "eps"))]
            if inner
            else []
        ),
        *([optim.AdamW(rest, fused=fused, **without("momentum"))] if rest else []),
    ]
