"""A model's own random start, made a block at a time and the same on any world size."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainer.errors import UserError
from trainer.models import internals
from trainer.models.library import LibraryNetwork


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
