"""Where a causal language model starts from, and how it is stored again."""

import copy
import functools
import zlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.weights import StoredWeights
from trainer.models import internals
from trainer.models.causal_lm.tokenizer import TextTokenizer
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.pretrained import PretrainedFolder, refusing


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


class ConvertedWeights(StoredWeights):
    """transformers renames some tensors as it loads them, and stacks those of experts.

    This applies its rules to one parameter at a time, so the model is never whole in memory.
    """

    def __init__(self, stored: StoredWeights, model: Any) -> None:
        self.folder, self.shapes = stored.folder, {}
        self._stored, self._model = stored, model
        self._renamed: dict[str, str] = {}
        # By first target: the converter, and its stored tensors with the pattern that each matched.
        self._groups: dict[str, tuple[Any, list[tuple[str, str]]]] = {}
        self._group_of: dict[str, str] = {}
        self._sort_keys()
        for group in self._groups:
            outlines = self._convert(
                group, lambda key: torch.empty(stored.shapes[key], device="meta")
            )
            for name, outline in outlines.items():
                self.shapes[name], self._group_of[name] = list(outline.shape), group

    def read(self, name: str, rows: slice = slice(None), checked: bool = True) -> Tensor:
        if name in self._renamed:
            return self._stored.read(self._renamed[name], rows, checked)
        return self._convert(self._group_of[name], self._stored.read)[name][rows]

    def _sort_keys(self) -> None:
        rules, wanted = get_model_conversion_mapping(self._model), self._model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = self._model.base_model_prefix
        for key in sorted(self._stored.shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted:
                name, pattern = key, None
            if pattern is None:
                self._renamed[name], self.shapes[name] = key, self._stored.shapes[key]
            else:
                self._groups.setdefault(name, (by_pattern[pattern], []))[1].append((key, pattern))

    def _convert(self, group: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        rule, sources = self._groups[group]
        converter = copy.deepcopy(rule)
        for key, pattern in sources:
            converter.add_tensor(group, key, pattern, functools.partial(read, key))
        with refusing(f"{self.folder}: the parts of {group} do not fit"):
            made = converter.convert(group, model=self._model, config=self._model.config)
        return {name: part[0] if isinstance(part, list) else part for name, part in made.items()}


class FreshWeights:
    """`model` is on the meta device, and is used up as scratch space."""

    def __init__(self, model: Any, seed: int) -> None:
        self._network, self._seed = LibraryNetwork(model), seed
        self._names = {module: name for name, module in self._network.named_modules()}
        self._drawn: dict[str, Tensor] = {}

    def read(self, name: str, rows: slice) -> Tensor:
        if name not in self._drawn:
            self._drawn = self._draw(self._unit_of(name))
        tensor = self._drawn[name]
        if tensor.isnan().any():
            raise UserError(f"transformers has no random start for {name}. Start from weights.")
        return tensor[rows] if tensor.ndim else tensor

    def _unit_of(self, name: str) -> list[nn.Module]:
        """A whole block, children first, since a layer may rescale the weights of its parts."""
        for block in self._network.blocks():
            if name.startswith(f"{self._names[block]}."):
                modules: list[nn.Module] = []
                block.apply(modules.append)
                return modules
        return [self._network.get_submodule(name.rpartition(".")[0])]

    @torch.no_grad()
    def _draw(self, unit: list[nn.Module]) -> dict[str, Tensor]:
        slots = [(m, key, p) for m in unit for key, p in m.named_parameters(recurse=False)]
        for module, key, outline in slots:
            setattr(module, key, nn.Parameter(torch.full(outline.shape, torch.nan)))
        with torch.random.fork_rng(devices=[]):
            label = f"{self._seed} {self._names[unit[-1]]}"
            torch.default_generator.manual_seed(zlib.crc32(label.encode()))
            for module in unit:
                internals.initialise(self._owner(module), module)
        drawn = {f"{self._names[m]}.{key}": getattr(m, key).detach() for m, key, _ in slots}
        for module, key, outline in slots:
            setattr(module, key, outline)
        return drawn

    def _owner(self, module: nn.Module) -> Any:
        """The innermost model around a module: the parts of a composite start in their own ways."""
        name = self._names[module]
        while not isinstance(owner := self._network.get_submodule(name), PreTrainedModel):
            name = name.rpartition(".")[0]
        return owner
