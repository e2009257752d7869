"""A DiffusionGemma model in transformers' layout."""

import copy
import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import DiffusionGemmaConfig

from trainer.errors import UserError
from trainer.io.files import read_json, write_json
from trainer.io.hub import locate_model
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights, write_shards
from trainer.models.diffusion_gemma.model import DiffusionGemma
from trainer.models.diffusion_gemma.text import ChatTokenizer
from trainer.models.library import LibraryNetwork, Reader, blueprint

MODEL_TYPE = "diffusion_gemma"
_CONFIG = "config.json"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]
_DECODER, _ENCODER = "model.decoder.", "model.encoder.language_model."


def is_checkpoint(folder: Path) -> bool:
    path = folder / _CONFIG
    return path.is_file() and read_json(path).get("model_type") == MODEL_TYPE


def text_config(config: dict[str, Any]) -> Any:
    text: Any = DiffusionGemmaConfig.from_dict(copy.deepcopy(config)).text_config
    text._attn_implementation, text._experts_implementation = "sdpa", "grouped_mm"
    return text


def outline(text: Any) -> LibraryNetwork:
    """The text model on the meta device. The vision tower is never built."""
    model = blueprint(lambda: DiffusionGemma(text))
    return LibraryNetwork(model, list(model.layers))


class Pretrained:
    """Opening one takes only its small files; the weights are fetched when first used."""

    def __init__(self, name: str) -> None:
        self._name, self.folder = name, locate_model(name, only=_SMALL_FILES)
        self._config = config = read_json(path := self.folder / _CONFIG)
        if (kind := config.get("model_type")) != MODEL_TYPE:
            raise UserError(f"{path} has model_type {kind!r}, and this recipe needs {MODEL_TYPE}.")
        if config.get("quantization_config"):
            raise UserError(f"{name} is quantised. Give the model with its original weights.")
        with self._blaming_config():
            self._text = text_config(config)
        is_tied = config.get("tie_word_embeddings", True) and self._text.tie_word_embeddings
        if not is_tied or self._text.use_bidirectional_attention == "all":
            raise UserError(f"{path}: the encoder must be causal, and tied to the decoder.")
        self.canvas_length = config.get("canvas_length") or DiffusionGemmaConfig.canvas_length
        self.is_bfloat16 = config.get("dtype", config.get("torch_dtype")) == "bfloat16"

    @cached_property
    def tokenizer(self) -> ChatTokenizer:
        generation = self.folder / "generation_config.json"
        stops = (read_json(generation) if generation.is_file() else {}).get("eos_token_id") or []
        stop_ids = stops if isinstance(stops, list) else [stops]
        return ChatTokenizer(self.folder / "tokenizer.json", self._text.vocab_size, stop_ids)

    @cached_property
    def weights(self) -> StoredWeights:
        folder = locate_model(self._name, only=[*_SMALL_FILES, "*.safetensors"])
        return StoredWeights(folder, TRANSFORMERS_FILE)

    def fingerprint(self) -> str:
        """Of the weights, the text model's config and the vocabulary, wherever they lie."""
        text = self._config.get("text_config")
        # One row of the stacked experts is a whole expert.
        parts = [self.tokenizer.vocabulary, text, self.weights.fingerprint(edge=1)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def outline(self) -> LibraryNetwork:
        with self._blaming_config():
            return outline(self._text)

    def reader(self, network: LibraryNetwork) -> Reader:
        """Check the files against an `outline`, and load its buffers. Ask before LoRA."""
        model, stored = network.model, self.weights
        keys = {_own_name(key): key for key in stored.shapes}
        for name, parameter in model.named_parameters():
            self._expect(keys.get(name, _DECODER + name), list(parameter.shape))
        for half, scalars in ((_ENCODER, model.encoder_scalars), (_DECODER, model.decoder_scalars)):
            for index in range(len(scalars)):
                self._expect(key := f"{half}layers.{index}.layer_scalar", [1])
                scalars[index] = stored.read(key).item()
        return lambda name, rows: stored.read(keys[name.removeprefix("model.")], rows)

    def write(self, folder: Path, tuned: Callable[[str, Tensor], Tensor], **config: Any) -> None:
        """A copy with each tensor `tuned`, by its name in our model, and these config changes.

        It keeps the stored names and types, and whatever was not trained, such as the vision tower.
        """

        def tensors() -> Iterator[tuple[str, Tensor]]:
            for key in self.weights.shapes:
                stored = self.weights.read(key)
                yield key, tuned(_own_name(key), stored).to(stored.dtype)

        for pattern in _SMALL_FILES:
            for path in self.folder.glob(pattern):
                if not path.name.endswith(".index.json"):
                    shutil.copyfile(path, folder / path.name)
        write_json(folder / _CONFIG, self._config | config)
        write_shards(folder, tensors())

    @contextmanager
    def _blaming_config(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The config and the layers check fields in their own ways.
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"{self.folder / _CONFIG} describes no usable model: {cause}") from None

    def _expect(self, key: str, shape: list[int]) -> None:
        if (found := self.weights.shapes.get(key, "absent")) != shape:
            raise UserError(
                f"{self.weights.folder}: {key} is {found} in the weights, "
                f"but {shape} in the network that {_CONFIG} describes."
            )


def _own_name(key: str) -> str:
    """A file may hold a shared weight under the name of any of its users, or of several."""
    if key == "lm_head.weight":
        return "embed_tokens.weight"
    return key.removeprefix(_DECODER).removeprefix(_ENCODER)
