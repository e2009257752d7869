"""A causal language model's folder: its tokenizer, its stored or random weights, and its export."""

import copy
import functools
import tempfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

import tokenstream
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.weights import StoredWeights
from trainer.models import internals
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.pretrained import PretrainedFolder, refusing, tokenizer_digest

_SHORT_TEXT = 4096


class TextTokenizer:
    """Encodes a document as the tokenizer's usual opening tokens, its text, and the end token.

    Text that spells a special token stays text.
    """

    def __init__(self, folder: Path) -> None:
        with refusing(f"{folder} has no tokenizer that gives offsets"):
            self.library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._plain = plain = Tokenizer.from_str(self.library.backend_tokenizer.to_str())
        plain.no_padding()
        plain.no_truncation()
        plain.encode_special_tokens = True
        # Without any files, transformers makes up a tokenizer of special tokens alone.
        if set(plain.get_vocab()) <= set(self.library.all_special_tokens):
            raise UserError(f"{folder} has no tokenizer. Save one there, with save_pretrained.")
        if self.library.eos_token_id is None:
            raise UserError(f"{folder}: the tokenizer has no eos_token, which ends each document.")
        self.end: int = self.library.eos_token_id
        example = plain.encode("a")
        added = [sequence is None for sequence in example.sequence_ids]
        self.opening: list[int] = example.ids[: added.index(False)] if False in added else []
        # It would trim the offsets of spaces to nothing.
        plain.post_processor = None
        added_tokens = plain.get_added_tokens_decoder().items()
        self._special_ids = {number for number, token in added_tokens if token.special}

    def fingerprint(self) -> str:
        return tokenizer_digest(self._plain, self.opening, self.end)

    @property
    def ids_for_text(self) -> int:
        """One more than the largest id that a document can hold."""
        ordinary = set(self._plain.get_vocab().values()) - self._special_ids
        return 1 + max(self.end, *self.opening, *ordinary)

    @property
    def digits(self) -> dict[int, int]:
        """The value of each token that is one ASCII digit, by its id."""
        found = {self._plain.token_to_id(str(value)): value for value in range(10)}
        return {token: value for token, value in found.items() if token is not None}

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Count each `document`'s tokens with tokenstream's tokenizer: faster, but no offsets."""
        counts = np.zeros(len(texts), dtype=np.int64)
        # It pads to the longest text, so like lengths go together.
        groups: dict[int, list[int]] = defaultdict(list)
        for number, text in enumerate(texts):
            groups[(len(text) // _SHORT_TEXT).bit_length()].append(number)
        options: Any = {"max_length": None, "pad_id": self.end, "split_special_tokens": True}
        for members in groups.values():
            group = [texts[number] for number in members]
            _, mask = tokenstream.encode(group, tokenizer=self._file.name, **options)
            counts[members] = mask.sum(1)
        return (counts + len(self.opening) + 1).tolist()

    @cached_property
    def _file(self) -> IO[bytes]:
        """The tokenizer as loaded: the folder's file may be absent, or amended by transformers."""
        file = tempfile.NamedTemporaryFile(suffix=".json")  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._plain.save(file.name, pretty=False)
        return file

    def document(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return ids [L] and their half-open character ranges [L, 2], empty for added tokens."""
        encoding = self._plain.encode(text)
        offsets = [(0, 0)] * len(self.opening) + encoding.offsets + [(0, 0)]
        return np.array([*self.opening, *encoding.ids, self.end]), np.array(offsets)

    def prompt(self, text: str) -> list[int]:
        """Encode a prompt. An empty one becomes the end token, as between two documents."""
        return [*self.opening, *self._plain.encode(text).ids] or [self.end]

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(list(ids))


class Origin(PretrainedFolder):
    """The model that a run starts from. `from_scratch` takes only its config and tokenizer."""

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
        """Build the model on the meta device, without reading weights."""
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
        """Return a reader of the starting weights for an `outline`. Call it before adding LoRA."""
        if self._from_scratch:
            return FreshWeights(self.outline(), seed).read
        return network.reader(ConvertedWeights(self.weights, network.model))

    def write(self, folder: Path, weights: dict[str, Tensor]) -> None:
        """Write a folder that `AutoModelForCausalLM` and `AutoTokenizer` load."""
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
    """Stored weights under the names that transformers gives them in memory, with experts stacked.

    Its rules are applied to one parameter at a time, so the model is never whole in memory.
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
    """Draws a meta-device model's initial weights a block at a time, alike on any world size."""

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
        """List the modules to initialise together, children first: a block may rescale them."""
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
        """Return the innermost model around a module, since each initialises in its own way."""
        name = self._names[module]
        while not isinstance(owner := self._network.get_submodule(name), PreTrainedModel):
            name = name.rpartition(".")[0]
        return owner
