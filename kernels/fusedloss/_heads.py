"""A linear head: its guidance, its bias, and matmuls that write fp32 or wider."""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedloss import _onednn
from fusedloss._arguments import check_floats, sample_scale, wide_dtype

# Elsewhere a 16-bit matmul cannot write fp32, and on many CPUs it is 100 times slower.
_NARROW_MATMUL_DEVICES = ("cuda",)
# Up to this width a head costs so little that fp64 can stand in for a true fp32 matmul.
_EXACT_WIDTH = 512
# A GPU's fast 16-bit matmuls need every row to start at a multiple of so many values.
ROW_ALIGNMENT = 16


class Head(NamedTuple):
    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [vocabulary, width]


def guided_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    *,
    bias_name: str = "bias",
    scale_name: str = "scale",
) -> Head:
    """Flatten the tokens, and apply guidance and bias. The head is linear, so one matmul serves."""
    scale = sample_scale(scale_name, scale, hidden)
    if uncond is not None:
        dtype = wide_dtype(hidden, uncond)
        hidden = mix(uncond.to(dtype), hidden.to(dtype), scale)
    head = Head(hidden.flatten(0, -2), weight)
    return head if bias is None else _with_bias(head, bias, bias_name)


def _with_bias(head: Head, bias: Tensor, name: str) -> Head:
    """Append the bias to the weight as a column, which is cheaper than a pass over the logits."""
    hidden, weight = head
    check_floats(name, bias, weight.device)
    if bias.shape != weight.shape[:1]:
        raise ValueError(f"{name} has shape {list(bias.shape)}; expected [{weight.shape[0]}]")

    def widened(matrix: Tensor, column: Tensor) -> Tensor:
        padding = -(matrix.shape[1] + 1) % ROW_ALIGNMENT
        return torch.cat([matrix, F.pad(column.to(matrix.dtype)[:, None], (0, padding))], dim=1)

    return Head(widened(hidden, hidden.new_ones(hidden.shape[0])), widened(weight, bias))


def mix(uncond: Tensor, cond: Tensor, scale: float | Tensor) -> Tensor:
    """Return uncond + scale · (cond − uncond), which is exactly `cond` where the scale is 1."""
    if isinstance(scale, Tensor):
        return torch.lerp(uncond, cond, scale.to(cond.dtype))
    return torch.lerp(uncond, cond, scale)


def operand_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """Return the dtype of a head's matmul operands. The results are always fp32 or wider."""
    wide = wide_dtype(hidden, weight)
    device = hidden.device.type
    if wide == torch.float64 or device not in _NARROW_MATMUL_DEVICES:
        return wide
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(hidden.dtype, weight.dtype)


def operands(head: Head, dtype: torch.dtype) -> Head:
    """Return the head detached and cast to `dtype`, as the matmuls read it."""
    return Head(head.hidden.detach().to(dtype), head.weight.detach().to(dtype))


def unrounded(head: Head) -> Head:
    """Cast a narrow fp32 head to fp64 if TF32 or bf16 matmuls would otherwise round it."""
    is_at_risk = head.weight.shape[1] <= _EXACT_WIDTH and _rounds_operands(head.weight)
    return operands(head, torch.float64) if is_at_risk else head


def _rounds_operands(weight: Tensor) -> bool:
    """Return whether PyTorch's global settings let an fp32 matmul round its operands."""
    if weight.dtype != torch.float32:
        return False
    libraries = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}
    library = libraries.get(weight.device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")


def matmul(
    left: Tensor, right: Tensor, out: Tensor, *, alpha: float = 1.0, accumulate: bool = False
) -> Tensor:
    """Write or add alpha · left @ right to `out`, which may be wider than the operands."""
    beta = int(accumulate)
    if left.dtype != out.dtype and left.is_cuda and _can_widen(left.device, left.dtype):
        return torch.addmm(out, left, right, out_dtype=out.dtype, alpha=alpha, beta=beta, out=out)
    left, right = left.to(out.dtype), right.to(out.dtype)
    if _onednn.is_faster(left, right):
        return _onednn.matmul(left, right, out, alpha, accumulate)
    return torch.addmm(out, left, right, alpha=alpha, beta=beta, out=out)


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the vendor library can multiply `dtype` into fp32, and warn if not."""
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
