"""Where a causal language model starts from, and how it is stored again."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.weights import StoredWeights
from trainer.models.causal_lm.converted import ConvertedWeights
from trainer.models.causal_lm.fresh import FreshWeights
from trainer.models.causal_lm.tokenizer import TextTokenizer
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.pretrained import PretrainedFolder, config_in, refusing


def is_causal_lm(folder: Path) -> bool:
    names = config_in(folder).get("architectures")
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return isinstance(names, list) and any(name in known for name in names)


class Origin(PretrainedFolder):
    """`from_scratch` takes only the config and the tokenizer."""

    def __init__(self, name: str | Path, from_scratch: bool = False) -> None:
        super().__init__(name)
        self._from_scratch, self._config = from_scratch, self.stored_config

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.folder)

    @cached_property
    def weights(self) -> StoredWeights:
        try:
            return super().weights
        except UserError as error:
            raise UserError(
                f"{error} To train from random weights, set model.from_scratch=true."
            ) from None

    def fingerprint(self) -> str:
        weights = None if self._from_scratch else self.weights.fingerprint()
        return digest([weights, self._config, self.tokenizer.library.get_vocab()])

    def outline(self) -> Any:
        """The model on the meta device, which takes no weights to make."""
        path = self.config_path
        with refusing(f"{path} describes no causal language model that transformers has"):
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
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
            if (self.folder / "generation_config.json").is_file():
                model.generation_config = GenerationConfig.from_pretrained(self.folder)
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
        return network.reader(ConvertedWeights(self.weights, network.model))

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
        with refusing(f"{folder} cannot be written"):
            model.save_pretrained(folder)
        self.tokenizer.library.save_pretrained(folder)
