"""A DiffusionGemma model in transformers' layout."""

import copy
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import DiffusionGemmaConfig

from trainer.errors import UserError
from trainer.io.files import digest, read_json, write_json
from trainer.io.weights import write_shards
from trainer.models.diffusion_gemma.model import DiffusionGemma
from trainer.models.diffusion_gemma.text import ChatTokenizer
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.pretrained import PretrainedFolder, refusing

MODEL_TYPE = "diffusion_gemma"
_DECODER, _ENCODER = "model.decoder.", "model.encoder.language_model."


def text_config(config: dict[str, Any]) -> Any:
    kernels = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    return DiffusionGemmaConfig.from_dict(copy.deepcopy(config) | kernels).text_config


def outline(text: Any) -> LibraryNetwork:
    """Build the text model on the meta device, without the vision tower."""
    model = blueprint(lambda: DiffusionGemma(text))
    return LibraryNetwork(model, list(model.layers))


class Pretrained(PretrainedFolder):
    small_files = ("*.json", "*.jinja", "tokenizer.model")

    def __init__(self, name: str) -> None:
        super().__init__(name)
        config, path = self.stored_config, self.config_path
        if (kind := config.get("model_type")) != MODEL_TYPE:
            raise UserError(f"{path} has model_type {kind!r}, and this recipe needs {MODEL_TYPE}.")
        with refusing(f"{path} describes no usable model"):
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

    def fingerprint(self) -> str:
        text = self.stored_config.get("text_config")
        # One row of the stacked experts is a whole expert.
        return digest([self.tokenizer.vocabulary, text, self.weights.fingerprint(edge=1)])

    def outline(self) -> LibraryNetwork:
        with refusing(f"{self.config_path} describes no usable model"):
            return outline(self._text)

    def reader(self, network: LibraryNetwork) -> Reader:
        """Check the files against an `outline`, and load its buffers. Call it before LoRA."""
        model, stored = network.model, self.weights
        keys = {_own_name(key): key for key in stored.shapes}
        for name, parameter in model.named_parameters():
            stored.expect(keys.get(name, _DECODER + name), list(parameter.shape))
        for half, scalars in ((_ENCODER, model.encoder_scalars), (_DECODER, model.decoder_scalars)):
            for index in range(len(scalars)):
                stored.expect(key := f"{half}layers.{index}.layer_scalar", [1])
                scalars[index] = stored.read(key).item()
        return lambda name, rows: stored.read(keys[name.removeprefix("model.")], rows)

    def write(self, folder: Path, tune: Callable[[str, Tensor], Tensor], **config: Any) -> None:
        """Write a copy with these config changes, and each tensor passed through `tune`.

        It keeps the stored names and types, and whatever was not trained, such as the vision tower.
        """

        def tuned(key: str) -> Tensor:
            # The vision tower has bounds that are infinite by design.
            stored = self.weights.read(key, checked=key.startswith(_DECODER))
            return tune(_own_name(key), stored).to(stored.dtype)

        for pattern in self.small_files:
            for path in self.folder.glob(pattern):
                if not path.name.endswith(".index.json"):
                    shutil.copyfile(path, folder / path.name)
        write_json(folder / self.config_path.name, self.stored_config | config)
        write_shards(folder, ((key, tuned(key)) for key in self.weights.shapes))


def _own_name(key: str) -> str:
    """Return our name for a stored key. A tied weight may be stored under any of its names."""
    if key == "lm_head.weight":
        return "embed_tokens.weight"
    return key.removeprefix(_DECODER).removeprefix(_ENCODER)
