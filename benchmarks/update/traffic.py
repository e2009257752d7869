"""The bytes that one layer of URSA 1.7B moves outside its matmuls and attention, in bf16.

They are counted, not timed: from the operators of eager PyTorch, and from the kernels that Inductor
fuses them into. Nothing runs, so this needs no GPU.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor import config as inductor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.io.terminal import print_table
from trainer.models.ursa.config import HEAD_WIDTH, TransformerConfig
from trainer.models.ursa.transformer import URSA

_NOT_COUNTED = ("aten::mm", "aten::_scaled_dot_product", "aten::_unsafe_view", "prim::")


class Traffic(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not (operation.is_view or operation.name().startswith(_NOT_COUNTED)):
            self.total += sum(
                t.nbytes for t in tree_leaves((args, result)) if isinstance(t, Tensor)
            )
        return result


def layer_and_inputs(tokens: int) -> tuple[torch.nn.Module, tuple[Any, ...]]:
    config = TransformerConfig()
    layer = URSA(config).blocks()[0].bfloat16()
    states = torch.empty(1, tokens, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
    return layer.to_empty(device="cpu"), (
        states,
        tuple(torch.empty(2, tokens, 1, HEAD_WIDTH)),
        None,
    )


def eager(tokens: int, norm_dtype: torch.dtype) -> int:
    def one_kernel(x: Tensor, *options: object) -> Tensor:
        """What a GPU's norm moves. A CPU's is several operators."""
        return x.to(norm_dtype).clone()

    layer, inputs = layer_and_inputs(tokens)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with fake, patch("torch.nn.functional.rms_norm", one_kernel), Traffic() as traffic:
        layer(*inputs)
    return traffic.total


def compiled(tokens: int) -> int:
    sizes: list[int] = []

    def count(kernels: list[Any]) -> list[Any]:
        sizes.extend(k.get_read_write_buffers_sizes() for k in kernels if not k.is_extern())
        raise InterruptedError  # Before any code is generated.

    layer, inputs = layer_and_inputs(tokens)
    counting = inductor.patch(_post_fusion_custom_pass=count, force_disable_caches=True)
    with counting, suppress(torch._dynamo.exc.ShortenTraceback):
        torch.compile(layer, fullgraph=True)(*inputs)
    if not sizes:
        raise RuntimeError("Inductor did not reach its fusion pass.")
    return sum(sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=33_601)
    tokens = parser.parse_args().tokens
    counts = {
        "eager, with norms in fp32": eager(tokens, torch.float32),
        "eager": eager(tokens, torch.bfloat16),
        "compiled": compiled(tokens),
    }
    print_table(["Forward pass", "GB"], ([k, f"{size / 1e9:.2f}"] for k, size in counts.items()))


if __name__ == "__main__":
    main()
