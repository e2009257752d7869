"""Matmuls that write fp32 or wider, whatever the precision of their operands."""

import functools
import warnings

import torch
from torch import Tensor


def matmul(
    left: Tensor, right: Tensor, out: Tensor, *, alpha: float = 1.0, accumulate: bool = False
) -> Tensor:
    """Write or add alpha · left @ right to `out`, which may be wider than the operands."""
    beta = int(accumulate)
    if left.dtype != out.dtype and left.is_cuda and _can_widen(left.device, left.dtype):
        return torch.addmm(out, left, right, out_dtype=out.dtype, alpha=alpha, beta=beta, out=out)
    left, right = left.to(out.dtype), right.to(out.dtype)
    return torch.addmm(out, left, right, alpha=alpha, beta=beta, out=out)


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the vendor library multiplies `dtype` into fp32, as older GPUs and builds do not."""
    operand = torch.ones(16, 16, device=device, dtype=dtype)
    out = torch.ones(16, 32, device=device, dtype=torch.float32)[:, :16]  # Rows may be padded.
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
