"""A frozen backbone in bitsandbytes' int8 or NF4, whole on every rank.

    layers = quantize(network, "int8")      # After LoRA is added, and before placing.
    engine.place(network, read)
    load_quantized(layers, read, device)

The quantised weights are no parameters, so sharding and checkpoints pass over them.
"""

import importlib.util
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.errors import UserError
from trainer.models.causal_lm.settings import Quantization
from trainer.models.library import LibraryNetwork, Reader

# As in transformers: input columns with a larger value than this are multiplied unquantised.
_OUTLIER_THRESHOLD = 6.0
# NF4 has an fp32 scale for every 64 weights.
_BITS = {"int8": 8, "int4": 4.5}


def require_bitsandbytes() -> None:
    if not importlib.util.find_spec("bitsandbytes"):
        raise UserError(
            "Quantisation needs bitsandbytes: pip install 'tokenstream-trainer[quantization]'"
        )


class QuantizedLinear(nn.Module):
    def __init__(self, layer: Any, kind: Quantization) -> None:
        super().__init__()
        self.kind, self.count = kind, layer.weight.numel()
        self.bias = layer.bias
        self._stored_rows, self._is_transposed = len(layer.weight), isinstance(layer, Conv1D)

    @property
    def bytes(self) -> int:
        return int(self.count * _BITS[self.kind] / 8)

    def load(self, read: Reader, name: str, device: torch.device) -> None:
        weight = read(f"{name}.weight", slice(0, self._stored_rows)).to(device)
        weight = (weight.T if self._is_transposed else weight).contiguous()
        self._weight = _Int8(weight) if self.kind == "int8" else _NF4(weight)

    @torch.compiler.disable
    def forward(self, inputs: Tensor) -> Tensor:
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs = _FrozenProduct.apply(inputs, self._weight)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


def linear_layers(network: LibraryNetwork) -> dict[str, Any]:
    """Return the blocks' linear layers by name, without experts' routers, which subclass them."""
    in_blocks = {module for block in network.blocks() for module in block.modules()}
    return {
        name: module
        for name, module in network.named_modules()
        if module in in_blocks
        and isinstance(module, nn.Linear | Conv1D)
        and type(module).__name__.endswith(("Linear", "Conv1D"))
    }


def quantize(network: LibraryNetwork, kind: Quantization) -> dict[str, QuantizedLinear]:
    """Replace the frozen linear layers of the blocks. Embeddings, norms and the head stay."""
    layers = {}
    for name, module in linear_layers(network).items():
        if not module.weight.requires_grad:
            layers[name] = QuantizedLinear(module, kind)
            network.set_submodule(name, layers[name])
    if not layers:
        raise UserError("The model's blocks have no linear layers to quantise.")
    return layers


def load_quantized(
    layers: Mapping[str, QuantizedLinear], read: Reader, device: torch.device
) -> None:
    """Load and quantise one layer at a time, so the unquantised backbone is never in memory."""
    # It would say, for every product, that it rounds its inputs.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    for name, layer in layers.items():
        layer.load(read, name, device)


class _Int8:
    def __init__(self, weight: Tensor) -> None:
        import bitsandbytes as bnb

        self._bnb: Any = bnb
        self._state = state = self._bnb.MatmulLtState()
        state.threshold, state.has_fp16_weights = _OUTLIER_THRESHOLD, False
        state.CB, state.SCB, _ = self._bnb.functional.int8_vectorwise_quant(weight.half())

    def multiply(self, inputs: Tensor) -> Tensor:
        return self._bnb.matmul(inputs, self._state.CB, state=self._state)

    def dequantized(self) -> Tensor:
        return self._bnb.functional.int8_vectorwise_dequant(self._state.CB, self._state.SCB)


class _NF4:
    def __init__(self, weight: Tensor) -> None:
        import bitsandbytes as bnb

        self._bnb: Any = bnb
        self._packed, self._state = self._bnb.functional.quantize_4bit(
            weight, blocksize=64, quant_type="nf4"
        )

    def multiply(self, inputs: Tensor) -> Tensor:
        return self._bnb.matmul_4bit(inputs, self._packed.t(), quant_state=self._state)

    def dequantized(self) -> Tensor:
        return self._bnb.functional.dequantize_4bit(self._packed, self._state)


class _FrozenProduct(torch.autograd.Function):
    """Multiplies by a frozen weight without saving the inputs. bitsandbytes' own int8 graph
    holds them where activation checkpointing cannot drop them."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: _Int8 | _NF4) -> Tensor:
        ctx.weight = weight
        return weight.multiply(inputs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ ctx.weight.dequantized().to(upstream.dtype), None
