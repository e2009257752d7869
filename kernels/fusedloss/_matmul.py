"""Matmuls into a buffer of fp32 or wider, by the fastest route that PyTorch has on the device."""

import functools
import sys
import warnings
from pathlib import Path

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's set-up costs more than it saves.
_ONEDNN_MIN_WORK = 1 << 27
_ONEDNN_TILE_ELEMENTS = 1 << 20


def matmul(
    left: Tensor, right: Tensor, out: Tensor, *, alpha: float = 1.0, accumulate: bool = False
) -> Tensor:
    """Write or add alpha · left @ right to `out`, which may be wider than the operands."""
    beta = int(accumulate)
    if left.dtype != out.dtype and left.is_cuda and _can_widen(left.device, left.dtype):
        return torch.addmm(out, left, right, out_dtype=out.dtype, alpha=alpha, beta=beta, out=out)
    left, right = left.to(out.dtype), right.to(out.dtype)
    is_large = out.numel() * left.shape[1] >= _ONEDNN_MIN_WORK
    if is_large and out.is_cpu and out.dtype == torch.float32 and prefers_onednn():
        return _onednn_matmul(left, right, out, alpha, accumulate)
    return torch.addmm(out, left, right, alpha=alpha, beta=beta, out=out)


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the vendor library multiplies `dtype` into fp32, as older GPUs and builds do not."""
    operand = torch.ones(16, 16, device=device, dtype=dtype)
    out = torch.ones(16, 16, device=device, dtype=torch.float32)
    try:
        torch.addmm(out, operand, operand, out_dtype=out.dtype, out=out)
        torch.testing.assert_close(out, torch.full_like(out, 17))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:
        warnings.warn(
            f"fusedloss is using slower fp32 matmuls on {device}, because PyTorch cannot multiply "
            f"{dtype} into fp32 there: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def prefers_onednn() -> bool:
    """MKL, which is behind `torch.mm`, runs far below oneDNN's speed on AMD's AVX-512 CPUs.

    A timing would serve more CPUs, but a resumed run could then round differently.
    """
    return _is_amd_with_avx512() and has_onednn() and bool(torch.backends.mkldnn.enabled)


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


@functools.cache
def _is_amd_with_avx512() -> bool:
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return "AuthenticAMD" in Path("/proc/cpuinfo").read_text(encoding="utf-8")


def _onednn_matmul(
    left: Tensor, right: Tensor, out: Tensor, alpha: float, accumulate: bool
) -> Tensor:
    """oneDNN allocates its result, so take tiles that are small enough to stay in cache."""
    step = max(_ONEDNN_TILE_ELEMENTS // min(out.shape), 1)
    is_tall = out.shape[0] >= out.shape[1]
    for start in range(0, max(out.shape), step):
        tile = slice(start, start + step)
        rows, columns = (tile, slice(None)) if is_tall else (slice(None), tile)
        weight = right[:, columns].T
        if not weight.T.is_contiguous():  # It has fast kernels only for the two dense layouts.
            weight = weight.contiguous()
        product = torch.ops.mkldnn._linear_pointwise(left[rows], weight, None, "none", [], "")
        if accumulate:
            out[rows, columns].add_(product, alpha=alpha)
        else:
            torch.mul(product, alpha, out=out[rows, columns])
    return out
