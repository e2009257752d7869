"""A pretrained image model of transformers, as a source of features and a judge of prompts."""

from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer.data.tokenstream_private import file_sha256
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.locations import locate_model
from trainer.io.media import Clip
from trainer.io.terminal import Notices
from trainer.models.pretrained import refusing

_FILES = ("*.json", "model*.safetensors", "*.model", "merges.txt", "vocab.txt")
_FRAMES_AT_ONCE = 16
_PROMPTS_CACHED = 4096


class ImageModel:
    """An image model such as DINOv2, or an image-text model such as SigLIP or CLIP."""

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
        self.reads_text = hasattr(self._network, "get_text_features")
        with refusing(f"{name} gives no pooled features for a picture alone"):
            features = self.features(np.zeros((1, 8, 8, 3), np.uint8))
        if self.reads_text:
            with refusing(f"{name} cannot compare a picture with a text"):
                self._embed_text = lru_cache(_PROMPTS_CACHED)(_TextTower(folder, self._network))
                self.match(features, "a")

    def to(self, device: torch.device) -> Self:
        self._network.to(device)
        return self

    @torch.no_grad()
    def features(self, frames: Clip) -> Tensor:
        """Return the pooled output for each frame, [frames, dimensions], on the CPU."""
        embed = self._network.get_image_features if self.reads_text else self._network
        pooled = []
        for start in range(0, len(frames), _FRAMES_AT_ONCE):
            inputs = self._processor(
                images=list(frames[start : start + _FRAMES_AT_ONCE]),
                input_data_format="channels_last",
                return_tensors="pt",
            )
            pooled.append(embed(**inputs.to(self._network.device)).pooler_output.flatten(1).cpu())
        return torch.cat(pooled)

    def match(self, features: Tensor, prompt: str) -> float:
        """Return the mean cosine between a clip's `features` and the embedding of its prompt."""
        return float(torch.cosine_similarity(features, self._embed_text(prompt)).mean())


class _TextTower:
    """Embeds a prompt, cut to the length that the model reads, as [1, dimensions] on the CPU."""

    def __init__(self, folder: Path, network: Any) -> None:
        from transformers import AutoTokenizer

        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its files, a tokenizer may still load, and read every word as unknown.
        if self._tokenizer.get_vocab().keys() <= {*self._tokenizer.all_special_tokens}:
            raise ValueError("its tokenizer's files are missing.")
        positions = network.config.text_config.max_position_embeddings
        self._length = min(positions, self._tokenizer.model_max_length)
        self._network, self._notices = network, Notices()

    @torch.no_grad()
    def __call__(self, prompt: str) -> Tensor:
        if len(self._tokenizer(prompt, verbose=False).input_ids) > self._length:
            self._notices.warn(
                f"The image model reads {self._length} tokens, so longer prompts are matched by "
                f"their start alone. The first such prompt begins {prompt[:40]!r}.",
                "cut",
            )
        # SigLIP pools its last position, so it needs the padding that it was trained with.
        inputs = self._tokenizer(
            prompt,
            padding="max_length",
            truncation=True,
            max_length=self._length,
            return_tensors="pt",
        )
        embedded = self._network.get_text_features(**inputs.to(self._network.device))
        return embedded.pooler_output.cpu()


def image_model_digest(name: str) -> str:
    """Hash a model's weights, configs and tokenizer, without loading it."""
    folder, hashes = locate_model(name, _FILES), {}
    for path in (path for pattern in _FILES for path in folder.glob(pattern)):
        with refusing(f"{path} cannot be read"):
            hashes[path.name] = file_sha256(path)
    return digest(hashes)
