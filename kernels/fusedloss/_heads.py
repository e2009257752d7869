"""A linear head: its guidance, the precision of its matmuls, and the matmuls themselves."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss._arguments import sample_scale, wide_dtype

# Elsewhere a 16-bit matmul cannot write fp32, and on many CPUs it is 100 times slower.
_NARROW_MATMUL_DEVICES = ("cuda",)


class Head(NamedTuple):
    hidden: Tensor  # [tokens, width]
    weight: Tensor  # [vocabulary, width]


def guided_head(
    hidden: Tensor,
    weight: Tensor,
    uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    scale_name: str = "scale",
) -> Head:
    """Flatten the tokens, and guide before the head: it is linear, so one matmul serves."""
    scale = sample_scale(scale_name, scale, hidden)
    if uncond is not None:
        dtype = wide_dtype(hidden, uncond)
        hidden = mix(uncond.to(dtype), hidden.to(dtype), scale)
    return Head(hidden.flatten(0, -2), weight)


def mix(uncond: Tensor, cond: Tensor, scale: float | Tensor) -> Tensor:
    """uncond + scale · (cond − uncond), which is exactly `cond` where the scale is 1."""
    if isinstance(scale, Tensor):
        return torch.lerp(uncond, cond, scale.to(cond.dtype))
    return torch.lerp(uncond, cond, scale)


def operand_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    """The dtype in which a head's matmuls read their operands. They always write fp32 or wider."""
    wide = wide_dtype(hidden, weight)
    device = hidden.device.type
    if wide == torch.float64 or device not in _NARROW_MATMUL_DEVICES:
        return wide
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return torch.promote_types(hidden.dtype, weight.dtype)


def operands(head: Head, dtype: torch.dtype) -> Head:
    """The head as the matmuls read it, cut off from autograd."""
    return Head(head.hidden.detach().to(dtype), head.weight.detach().to(dtype))


def matmul(
    left: Tensor, right: Tensor, out: Tensor, *, alpha: float = 1.0, accumulate: bool = False
) -> Tensor:
    """Write or add alpha · left @ right to `out`, which may be wider than the operands."""
    beta = int(accumulate)
    if left.dtype != out.dtype and _can_widen(left.device, left.dtype):
        return torch.addmm(out, left, right, out_dtype=out.dtype, alpha=alpha, beta=beta, out=out)
    return torch.addmm(
        out, left.to(out.dtype), right.to(out.dtype), alpha=alpha, beta=beta, out=out
    )


@functools.cache
def _can_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the vendor library multiplies `dtype` into fp32, as older GPUs and builds do not."""
    operand = torch.ones(16, 16, device=device, dtype=dtype)
    out = torch.ones(16, 16, device=device, dtype=torch.float32)
    try:
        torch.addmm(out, operand, operand, out_dtype=out.dtype, out=out)
        return bool((out == 17).all())
    except RuntimeError:
        return False
