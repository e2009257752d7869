"""The frozen parts of a pipeline: text to embeddings, and pictures to latents and back."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from trainer.io.files import read_json
from trainer.io.weights import TRANSFORMERS_FILE, WEIGHTS_FILE, StoredWeights
from trainer.models.pretrained import refusing
from trainer.models.sd3.folder import SD3Folder, transformer_blueprint

CLIP_POSITIONS = 77
_TEXT_MODELS = {
    "": "CLIPTextModelWithProjection",
    "_2": "CLIPTextModelWithProjection",
    "_3": "T5EncoderModel",
}


def make_pipeline(**components: Any) -> Any:
    verbosity = transformers.logging.get_verbosity()
    # Importing the class advises torchvision, for image processors that are never used here.
    transformers.logging.set_verbosity_error()
    kind = diffusers.StableDiffusion3Pipeline
    transformers.logging.set_verbosity(verbosity)
    return kind(**components)


@contextmanager
def _loading(folder: SD3Folder, name: str, weights: str | None = None) -> Iterator[str]:
    path = folder.component(name)
    with refusing(f"{path} cannot be loaded"):
        yield str(path)
    if weights:
        StoredWeights(path, weights).check_finite()


class Autoencoder:
    def __init__(self, folder: SD3Folder, device: torch.device) -> None:
        with _loading(folder, "vae", WEIGHTS_FILE) as path:
            kind: Any = diffusers.AutoencoderKL
            self._vae = kind.from_pretrained(path, use_safetensors=True).to(device)
        config, self._device = self._vae.config, device
        self._shift, self._scale = config.shift_factor or 0, config.scaling_factor
        # Not the pipeline's vae_scale_factor, which counts widths and not blocks.
        self.stride = 2 ** sum(bool(block.downsamplers) for block in self._vae.encoder.down_blocks)

    @torch.no_grad()
    def encode(self, picture: NDArray[np.uint8], generator: torch.Generator) -> Tensor:
        """One sample of the posterior of [height, width, 3], shifted and scaled."""
        pixels = torch.tensor(picture, device=self._device).permute(2, 0, 1)[None] / 127.5 - 1
        latent = self._vae.encode(pixels).latent_dist.sample(generator)[0]
        return (latent - self._shift) * self._scale

    @torch.no_grad()
    def decode(self, latent: Tensor) -> NDArray[np.uint8]:
        pixels = self._vae.decode(latent[None] / self._scale + self._shift).sample[0]
        return ((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()


class PromptEncoder:
    """The pipeline's own `encode_prompt`, without loading its other components."""

    def __init__(self, folder: SD3Folder, device: torch.device, t5_positions: int) -> None:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        index = read_json(folder.folder / "model_index.json")
        parts: dict[str, Any] = {"tokenizer_3": None, "text_encoder_3": None}
        special: set[str] = set()
        for suffix, encoder in _TEXT_MODELS.items():
            if suffix == "_3" and None in index.get("text_encoder_3", [None]):
                continue  # SD3 may be saved without T5, and then has zeros in its place.
            with _loading(folder, name := f"tokenizer{suffix}") as path:
                parts[name] = transformers.AutoTokenizer.from_pretrained(
                    path, trust_remote_code=False
                )
            special |= set(parts[name].all_special_tokens)
            with _loading(folder, name := f"text_encoder{suffix}", TRANSFORMERS_FILE) as path:
                kind = getattr(transformers, encoder)
                parts[name] = kind.from_pretrained(
                    path, dtype=dtype, use_safetensors=True, trust_remote_code=False
                ).to(device)
        parts |= {"transformer": transformer_blueprint(folder.config).model, "vae": None}
        self._pipeline = make_pipeline(scheduler=folder.scheduler(), **parts)
        self._options = {"device": device, "max_sequence_length": t5_positions}
        self._special = re.compile("|".join(map(re.escape, special)), re.IGNORECASE)

    @torch.no_grad()
    def __call__(self, prompt: str) -> tuple[Tensor, Tensor]:
        """[L, D] and the pooled [Dp]."""
        # A space keeps a typed `</s>` text. split_special_tokens would not, as it is among T5's
        # ordinary pieces too; and it would change every "!", which one CLIP pads with.
        prompt = self._special.sub(lambda token: re.sub(r"\b", " ", token[0], count=1), prompt)
        tokens, _, pooled, _ = self._pipeline.encode_prompt(
            prompt, None, None, do_classifier_free_guidance=False, **self._options
        )
        return tokens[0].cpu(), pooled[0].cpu()
