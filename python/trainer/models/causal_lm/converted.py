"""Stored weights under the names that a transformers model has in memory."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from trainer.io.weights import StoredWeights
from trainer.models.pretrained import refusing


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
