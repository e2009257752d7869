"""Large fp32 matmuls through oneDNN, where it is twice as fast as the MKL behind `torch.mm`."""

import functools
import itertools

import torch
from torch import Tensor

from fusedloss._torch_private import onednn_linear

# oneDNN generates code for each new shape, which a small product does not repay.
_FEWEST_MULTIPLICATIONS = 1 << 27
# It allocates its result, so it is asked for one block at a time, which stays in cache.
_BLOCK = 1024


def is_faster(left: Tensor, right: Tensor) -> bool:
    return bool(
        left.is_cpu
        and left.dtype == torch.float32
        and left.numel() * right.shape[1] >= _FEWEST_MULTIPLICATIONS
        # Given gaps between rows, oneDNN falls back to a loop that is 1,000 times slower.
        and (right.is_contiguous() or right.T.is_contiguous())
        and torch.backends.mkldnn.enabled
        and _is_amd_with_avx512()
    )


def matmul(left: Tensor, right: Tensor, out: Tensor, alpha: float, accumulate: bool) -> Tensor:
    weight = right.T
    width = _BLOCK if weight.is_contiguous() else len(weight)
    for row, column in itertools.product(range(0, len(left), _BLOCK), range(0, len(weight), width)):
        rows, columns = slice(row, row + _BLOCK), slice(column, column + width)
        product, block = onednn_linear(left[rows], weight[columns]), out[rows, columns]
        if accumulate:
            block.add_(product, alpha=alpha)
        else:
            torch.mul(product, alpha, out=block)
    return out


@functools.cache
def _is_amd_with_avx512() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(torch.backends.mkldnn.is_available() and cpu.get("sse4a") and cpu.get("avx512_f"))
