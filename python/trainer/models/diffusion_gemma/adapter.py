"""The Gemma example's LoRA: the text model's linear layers and routers, but no expert."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.config.settings import AdapterSettings
from trainer.models import lora
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import library

_TARGETS = r".*\.((q|k|v|o|gate|up|down)_proj|router\.proj)"
# The Gemma example holds each of these pairs as one matrix, so the first has the second's A.
_SHARED_A = {"up_proj": "gate_proj", "v_proj": "k_proj"}
_A, _B = "lora_A.default.weight", "lora_B.default.weight"


def add_adapter(network: LibraryNetwork, settings: AdapterSettings) -> None:
    library.add_lora(network, library.lora_config(settings, _TARGETS))
    for name, module in list(network.named_modules()):
        if (owner := _owner_of_a(name)) != name:
            module.lora_A = network.get_submodule(owner).lora_A


def with_fresh_adapter(network: LibraryNetwork, stored: Reader, seed: int) -> Reader:
    """Add a new adapter's weights: A is uniform within ±√(6 / inputs), and B is zero."""
    otherwise = library.with_fresh_adapter(network, stored, seed)
    inputs = {name: parameter.shape[-1] for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        if not name.endswith(_A):
            return otherwise(name, rows)
        uniform = Draws(seed, 0, range(rows.start, rows.stop)).uniform(name, inputs[name])
        return torch.from_numpy(2 * uniform - 1).float() * math.sqrt(6 / inputs[name])

    return read


def merger(saved: lora.WholeReader, names: Iterable[str], scale: float) -> lora.Merger:
    """Return a merger of the saved adapter. A shared A was saved once, under its owner's name."""
    sources = {name: name for name in names}
    for layer in [name.removesuffix(f".{_B}") for name in sources if name.endswith(_B)]:
        sources[f"{layer}.{_A}"] = f"{_owner_of_a(layer)}.{_A}"
    return lora.merger(lambda name: saved(sources[name]), sources, scale)


def _owner_of_a(module: str) -> str:
    parent, dot, name = module.rpartition(".")
    return parent + dot + _SHARED_A.get(name, name)
