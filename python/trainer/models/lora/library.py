"""peft's LoRA on a library model, with keyed starting values and no switching of gradients.

    read = network.reader(stored)
    add_lora(network, lora_config(settings))
    engine.place(network, with_fresh_adapter(network, read, seed))

Only the adapter trains, so the engine keeps it in fp32 whatever the type of the rest.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.compute.draws import normal_rows
from trainer.config.settings import AdapterSettings, PeftSettings
from trainer.errors import UserError
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import merge_into
from trainer.models.pretrained import refusing

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"


def lora_config(lora: AdapterSettings, usual_targets: str | Sequence[str] = ()) -> LoraConfig:
    """Build peft's config. Targets are endings of module names, a regex, or "all-linear"."""
    targets = (isinstance(lora, PeftSettings) and lora.lora_targets) or usual_targets
    return LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        target_modules=targets if isinstance(targets, str) else list(targets),
        init_lora_weights="gaussian",
    )


def add_lora(network: LibraryNetwork, config: LoraConfig) -> None:
    """Freeze a network that is still on the meta device, and give it an adapter."""
    names = [f".{name}" for name, _ in network.model.named_modules()]
    targets = config.target_modules or ()
    # peft passes over a mistyped target as long as another one matches.
    for target in () if isinstance(targets, str) else sorted(targets):
        if not any(name.endswith(f".{target}") for name in names):
            raise UserError(f"The LoRA target {target!r} names no module of the network.")
    with refusing("LoRA cannot be added"):
        inject_adapter_in_model(config, network.model, low_cpu_mem_usage=True)
    for layer in _layers(network):
        # Autocast would only turn the fp32 copy of each input back again.
        layer.cast_input_dtype_enabled = False


def with_fresh_adapter(network: LibraryNetwork, stored: Reader, seed: int) -> Reader:
    """Add peft's "gaussian" start, A ~ N(0, 1/rank²) and B = 0, the same on any world size."""
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        if name.endswith(_DOWN):
            return normal_rows(seed, name, shapes[name], rows) / shapes[name][0]
        if ".lora_" in name:
            if not name.endswith(_UP):
                raise UserError(f"LoRA on an embedding is not supported: {name}.")
            return torch.zeros(rows.stop - rows.start, *shapes[name][1:])
        return stored(name.replace(".base_layer.", "."), rows)

    return read


@contextmanager
def without_adapter(network: nn.Module) -> Iterator[None]:
    """Run the network as it was before training, without gradients.

    Nothing that runs in here is recomputed later, so a live graph always meets its adapter again.
    """
    _enable_adapter(network, False)
    try:
        with torch.no_grad():
            yield
    finally:
        _enable_adapter(network, True)


def _enable_adapter(network: nn.Module, is_enabled: bool) -> None:
    """Switch the adapter, but keep `requires_grad`: changing it loses gradients under FSDP."""
    for layer in _layers(network):
        trains = {parameter: parameter.requires_grad for parameter in layer.parameters()}
        layer.enable_adapters(is_enabled)
        for parameter, requires_grad in trains.items():
            parameter.requires_grad_(requires_grad)


def adapter_state(names: Iterable[str], read: Callable[[str], Tensor]) -> dict[str, Tensor]:
    """Return trained parameters by the names that peft's files use."""
    return {name.replace(".default.", "."): read(name) for name in names}


@torch.no_grad()
def merged_state(network: LibraryNetwork) -> dict[str, Tensor]:
    """Add any adapter to a whole network's weights, and give those under their usual names."""
    for layer in _layers(network):
        down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
        weight = layer.weight.T if isinstance(layer.base_layer, Conv1D) else layer.weight
        merge_into(weight, down, up, layer.scaling["default"])
    state = network.model.state_dict()
    return {k.replace(".base_layer.", "."): v for k, v in state.items() if ".lora_" not in k}


def _layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, LoraLayer)]
