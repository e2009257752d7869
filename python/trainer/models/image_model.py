"""A pretrained image model of transformers, as a source of features."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.io.media import Clip
from trainer.models.pretrained import refusing

_FILES = ("*.json", "model*.safetensors")
_FRAMES_AT_ONCE = 16


class ImageModel:
    """Computes pictures' features: the model's pooled output, after its own preprocessing."""

    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, AutoModel  # Slow, and seldom needed.

        folder = locate_model(name, _FILES)
        with refusing(f"{name} does not load as an image model"):
            # Always PIL, so that scores do not depend on whether torchvision is installed.
            self._processor: Any = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )
            self._network, report = AutoModel.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{name} has no weights for {missing[0]}, which would be random.")
        with refusing(f"{name} gives no pooled features for a picture alone"):
            self.features(np.zeros((1, 8, 8, 3), np.uint8))

    def to(self, device: torch.device) -> Self:
        self._network.to(device)
        return self

    @torch.no_grad()
    def features(self, frames: Clip) -> Tensor:
        """Return features [frames, dimensions], on the CPU."""
        pixels = self._processor(
            images=list(frames), input_data_format="channels_last", return_tensors="pt"
        )["pixel_values"]
        pooled = (
            self._network(pixel_values=part.to(self._network.device)).pooler_output
            for part in pixels.split(_FRAMES_AT_ONCE)
        )
        return torch.cat([part.flatten(1).cpu() for part in pooled])
