"""Where a causal language model starts from, and how it is stored again."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trainer.errors import UserError
from trainer.io.files import read_json
from trainer.io.hub import locate_model
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights
from trainer.models.causal_lm.converted import ConvertedWeights
from trainer.models.causal_lm.fresh import FreshWeights
from trainer.models.causal_lm.tokenizer import TextTokenizer
from trainer.models.library import LibraryNetwork, Reader, blueprint

_SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
# In the top folder only: many repositories hold other formats of the model below it.
_WEIGHT_FILES = ["model*.safetensors"]


def is_causal_lm(folder: Path) -> bool:
    path = folder / "config.json"
    names = read_json(path).get("architectures") if path.is_file() else None
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return isinstance(names, list) and any(name in known for name in names)


class Origin:
    """A folder or Hugging Face id. `from_scratch` takes only its config and tokenizer."""

    def __init__(self, name: str | Path, from_scratch: bool = False) -> None:
        self.name, self._from_scratch = name, from_scratch
        self._folder = locate_model(name, only=_SMALL_FILES)
        self._stored_config = read_json(self._folder / "config.json")
        if self._stored_config.get("quantization_config"):
            raise UserError(
                f"{name} is quantised already. Give the unquantised model, and set quantization."
            )

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self._folder)

    @cached_property
    def _weights(self) -> StoredWeights:
        folder = locate_model(self.name, only=[*_SMALL_FILES, *_WEIGHT_FILES])
        try:
            return StoredWeights(folder, TRANSFORMERS_FILE)
        except UserError as error:
            raise UserError(f"{error} For random weights, set model.from_scratch=true.") from None

    def fingerprint(self) -> str:
        """Of the weights, the config and the vocabulary, wherever they lie."""
        weights = None if self._from_scratch else self._weights.fingerprint()
        parts = [weights, self._stored_config, self.tokenizer.library.get_vocab()]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def outline(self) -> Any:
        """The model on the meta device, which takes no weights to make."""
        try:
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            # transformers' SDPA path leaves a cap on attention scores out.
            is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
            model = blueprint(
                lambda: AutoModelForCausalLM.from_config(
                    config,
                    dtype=torch.float32,
                    attn_implementation="eager" if is_capped else None,
                    trust_remote_code=False,
                )
            )
            if (self._folder / "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(self._folder)
        except Exception as error:  # Each config class checks its fields in its own way.
            cause = " ".join(str(error).split())[:200]
            raise UserError(
                f"{self._folder / 'config.json'} describes no causal language model that "
                f"transformers has: {cause}"
            ) from None
        if not isinstance(model.get_output_embeddings(), nn.Linear):
            raise UserError(f"{self.name}: a {config.model_type} model has no linear output layer.")
        return model

    def check_vocabulary(self, model: Any) -> None:
        rows = model.get_output_embeddings().out_features
        if (needed := self.tokenizer.ids_for_text) > rows:
            raise UserError(f"{self.name}: its tokenizer has {needed} ids, but its model {rows}.")

    def reader(self, network: LibraryNetwork, seed: int) -> Reader:
        """The starting weights of a network around an `outline`. Ask before LoRA."""
        if self._from_scratch:
            return FreshWeights(self.outline(), seed).read
        return network.reader(ConvertedWeights(self._weights, network.model))

    def write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """A folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""
        model = self.outline()
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        try:
            # Published models have sampling options that transformers loads but refuses to save.
            model.generation_config.validate(strict=True)
        except ValueError:
            model.generation_config = GenerationConfig.from_model_config(model.config)
        try:
            model.save_pretrained(folder)
        except SafetensorError as error:
            raise UserError(f"{folder} cannot be written: {error}.") from None
        self.tokenizer.library.save_pretrained(folder)
