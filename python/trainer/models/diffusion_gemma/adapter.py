"""Upstream's LoRA: every linear layer of the text model, the router included, but no expert."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.draws import Draws
from trainer.models import peft_lora
from trainer.models.library import LibraryNetwork, Reader

_TARGETS = r".*\.((q|k|v|o|gate|up|down)_proj|router\.proj)"
# Upstream holds each of these pairs as one matrix, so the first has the second's A.
_SHARED_A = {"up_proj": "gate_proj", "v_proj": "k_proj"}
_A, _B = "lora_A.default.weight", "lora_B.default.weight"


def add_adapter(network: LibraryNetwork, rank: int, scale: float) -> None:
    peft_lora.add_lora(network, peft_lora.lora_config(rank, rank * scale, _TARGETS))
    for name, module in list(network.named_modules()):
        if (owner := _owner_of_a(name)) != name:
            module.lora_A = network.get_submodule(owner).lora_A


def with_fresh_adapter(network: LibraryNetwork, stored: Reader, seed: int) -> Reader:
    """A is uniform within ±√(6 / inputs), and B is zero."""
    otherwise = peft_lora.with_fresh_adapter(network, stored, seed)
    inputs = {name: parameter.shape[-1] for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        if not name.endswith(_A):
            return otherwise(name, rows)
        uniform = Draws(seed, 0, range(rows.start, rows.stop)).uniform(name, inputs[name])
        return torch.from_numpy(2 * uniform - 1).float() * math.sqrt(6 / inputs[name])

    return read


def is_adapted(weight: str, adapter_names: set[str]) -> bool:
    return f"{weight.removesuffix('.weight')}.{_B}" in adapter_names


def merged(weight: str, base: Tensor, scale: float, read: Callable[[str], Tensor]) -> Tensor:
    """The fp32 weight that does alone what `base` does with its adapter."""
    module = weight.removesuffix(".weight")
    a, b = read(f"{_owner_of_a(module)}.{_A}"), read(f"{module}.{_B}")
    return torch.addmm(base.float(), b, a, alpha=scale)


def _owner_of_a(module: str) -> str:
    parent, dot, name = module.rpartition(".")
    return parent + dot + _SHARED_A.get(name, name)
