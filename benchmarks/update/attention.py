"""The speed and error of each of PyTorch's attention back ends, at URSA's shape, in bf16."""

import argparse
import sys
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.benchmark import Timer

from trainer.compute.attention import tried
from trainer.config.settings import Attention
from trainer.io.terminal import print_table
from trainer.models.ursa.config import HEAD_WIDTH, TransformerConfig

_BACKENDS: list[Attention] = ["cudnn", "flash4", "flash3", "flash", "efficient"]
# Only so many queries are compared with fp64, since all scores would not fit.
_CHECKED_QUERIES, _MOST_ERROR = 64, 0.03


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])


def with_gradients(inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    output = attend(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]


def error(inputs: list[Tensor], upstream: Tensor) -> float:
    """The largest relative error of the output and of the three gradients."""
    checked = slice(-_CHECKED_QUERIES, None)
    upstream = upstream.clone()
    upstream[:, :, : checked.start] = 0
    output, dq, dk, dv = with_gradients(inputs, upstream)
    q, k, v = (part.double() for part in inputs)
    with sdpa_kernel(SDPBackend.MATH):
        exact = with_gradients([q[:, :, checked], k, v], upstream[:, :, checked].double())
    found = [output[:, :, checked], dq[:, :, checked], dk, dv]
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def seconds(work: Callable[[], object]) -> float:
    return Timer("work()", globals={"work": work}).blocked_autorange(min_run_time=1).median


def measure(tokens: int, key_heads: int, device: str) -> tuple[float, float, float]:
    """TFLOP/s forward, and forward with backward; and the error."""
    heads = TransformerConfig.num_attention_heads
    upstream, *inputs = (
        torch.randn(1, tokens, count, HEAD_WIDTH, device=device, dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, heads, key_heads, key_heads)
    )
    upstream, teraflops = upstream.detach(), 4 * tokens**2 * heads * HEAD_WIDTH / 1e12
    return (
        teraflops / seconds(lambda: attend(*inputs)),
        3.5 * teraflops / seconds(lambda: with_gradients(inputs, upstream)),
        error(inputs, upstream),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=33_601)
    tokens, device = parser.parse_args().tokens, "cuda" if torch.cuda.is_available() else "cpu"
    results = {}
    for name in _BACKENDS:
        # This one does not take grouped heads.
        config = TransformerConfig()
        heads = config.num_attention_heads if name == "efficient" else config.num_key_value_heads
        try:
            with tried(name, torch.device(device), torch.bfloat16) as backend, sdpa_kernel(backend):
                results[name] = measure(tokens, heads, device)
        except (ImportError, RuntimeError) as refusal:
            print(f"{name} did not run: {str(refusal).splitlines()[0]}")
    print_table(
        [f"{tokens:,} tokens", "forward TFLOP/s", "with backward", "error against fp64"],
        ([name, *(f"{value:.3g}" for value in values)] for name, values in results.items()),
    )
    if not results or not all(values[-1] < _MOST_ERROR for values in results.values()):
        sys.exit(f"No back end ran, or one has an error above {_MOST_ERROR}.")


if __name__ == "__main__":
    main()
