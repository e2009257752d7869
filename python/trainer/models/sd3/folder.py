"""A diffusers pipeline's folder and its frozen encoders. Each is fetched only when needed."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from numpy.typing import NDArray
from torch import Tensor

from trainer.errors import UserError
from trainer.io.files import digest, read_json
from trainer.io.locations import locate_model
from trainer.io.weights import TRANSFORMERS_FILE, WEIGHTS_FILE, StoredWeights, write_safetensors
from trainer.models.library import LibraryNetwork
from trainer.models.pretrained import PretrainedFolder, refusing

_TRANSFORMER_CONFIG = "transformer/config.json"
_SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
# Configs, tokenizer files and main weights, but none of their variants.
_COMPONENT_FILES = ("*.json", "*.txt", "*.model", "*model.safetensors", "*model-*.safetensors")
CLIP_POSITIONS = 77
_TEXT_MODELS = {
    "": "CLIPTextModelWithProjection",
    "_2": "CLIPTextModelWithProjection",
    "_3": "T5EncoderModel",
}


def transformer_blueprint(config: dict[str, Any]) -> LibraryNetwork:
    """Build the transformer on the meta device, buffers too: its position table is stored."""
    with torch.device("meta"):
        return LibraryNetwork(SD3Transformer2DModel.from_config(config))


class SD3Folder(PretrainedFolder):
    small_files = ("model_index.json", _TRANSFORMER_CONFIG, _SCHEDULER_CONFIG)
    weight_files = tuple(f"transformer/{pattern}" for pattern in _COMPONENT_FILES)
    weights_path = Path("transformer", WEIGHTS_FILE)

    def component(self, name: str) -> Path:
        path = locate_model(self.name, [f"{name}/{pattern}" for pattern in _COMPONENT_FILES]) / name
        if not path.is_dir():
            raise UserError(f"{self.name} has no {name}/, as an SD3 pipeline's folder does.")
        return path

    @cached_property
    def config(self) -> Any:
        """The transformer's config, with diffusers' defaults filled in."""
        config = self._read(_TRANSFORMER_CONFIG, SD3Transformer2DModel)
        with refusing(str(self.config_path)):
            return transformer_blueprint(config).model.config

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def part_fingerprints(self) -> dict[str, str]:
        """Digest the two configs that training reads, without notes such as `_name_or_path`."""
        configs = [self.stored_config, read_json(self.folder / _SCHEDULER_CONFIG)]
        values = [{k: v for k, v in config.items() if not k.startswith("_")} for config in configs]
        return {"folder": digest(values)}

    def scheduler(self) -> Any:
        """Return a new scheduler, since sampling overwrites the table that training reads."""
        config = self._read(_SCHEDULER_CONFIG, FlowMatchEulerDiscreteScheduler)
        if config.get("use_dynamic_shifting"):
            raise UserError(f"{self.name}: the scheduler's use_dynamic_shifting is not supported.")
        return FlowMatchEulerDiscreteScheduler.from_config(config)

    def write_transformer(self, trained: dict[str, Tensor], destination: Path) -> None:
        """Write the two components that training needs, with these weights in place of ours."""
        for config in (_TRANSFORMER_CONFIG, _SCHEDULER_CONFIG):
            (destination / config).parent.mkdir()
            shutil.copyfile(self.folder / config, destination / config)
        rest = {
            name: self.weights.read(name).float() for name in self.weights.shapes.keys() - trained
        }
        write_safetensors(destination / "transformer" / WEIGHTS_FILE, trained | rest)

    def _read(self, name: str, kind: type) -> dict[str, Any]:
        config = read_json(path := self.folder / name)
        if (found := config.get("_class_name", kind.__name__)) != kind.__name__:
            raise UserError(f"{path} describes a {found}, not a {kind.__name__}.")
        return config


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
        """Encode a picture [height, width, 3] as one posterior sample, shifted and scaled."""
        pixels = torch.tensor(picture, device=self._device).permute(2, 0, 1)[None] / 127.5 - 1
        latent = self._vae.encode(pixels).latent_dist.sample(generator)[0]
        return (latent - self._shift) * self._scale

    @torch.no_grad()
    def decode(self, latent: Tensor) -> NDArray[np.uint8]:
        pixels = self._vae.decode(latent[None] / self._scale + self._shift).sample[0]
        return ((pixels + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()


class PromptEncoder:
    """Runs the pipeline's own `encode_prompt`, without loading its other components."""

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
        """Return the token embeddings [L, D] and the pooled one [Dp]."""
        # A space keeps a typed `</s>` text. split_special_tokens would not, as it is among T5's
        # ordinary pieces too; and it would change every "!", which one CLIP pads with.
        prompt = self._special.sub(lambda token: re.sub(r"\b", " ", token[0], count=1), prompt)
        tokens, _, pooled, _ = self._pipeline.encode_prompt(
            prompt, None, None, do_classifier_free_guidance=False, **self._options
        )
        return tokens[0].cpu(), pooled[0].cpu()
