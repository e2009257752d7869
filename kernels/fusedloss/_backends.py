"""Choosing a back end, and checking the Triton kernels before "auto" trusts them."""

import functools
import warnings
from typing import Literal

import torch
from torch import Tensor

from fusedloss import _torch_rows
from fusedloss._noise import NoiseKey, hash_keys
from fusedloss._rows import CrossEntropy, Divergence, Jump, RowOperations

Backend = Literal["auto", "triton", "torch"]

# Vocabulary and row stride, for each of a kernel's two variants: aligned to 16 elements, or not.
_ROW_LAYOUTS = ((4352, 4352), (1025, 1040))


def check_backend(backend: str) -> None:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f'backend must be "auto", "triton" or "torch", not {backend!r}')


def select(backend: str, *operands: Tensor) -> RowOperations:
    """The row operations for a call. Gradients take the dtype of its first operand."""
    device = operands[0].device
    has_fp64 = any(operand.dtype == torch.float64 for operand in operands)
    if backend == "triton":
        if has_fp64:
            raise TypeError('backend="triton" computes in fp32; use backend="torch" for float64')
        return _triton(device)
    if backend == "auto" and device.type == "cuda" and not has_fp64:
        return checked_triton(device, operands[0].dtype)
    return _torch_rows


def _triton(device: torch.device) -> RowOperations:
    try:
        from fusedloss import _triton_rows
    except ImportError as error:
        raise RuntimeError(
            f'backend="triton" needs the triton package ({error}); '
            'install it, or use backend="torch"'
        ) from error
    if device.type != "cuda" and not _triton_rows.INTERPRETED:
        raise RuntimeError(
            f'backend="triton" needs tensors on a GPU, and these are on {device}. Use '
            'backend="auto", or set TRITON_INTERPRET=1 before triton is imported to interpret '
            "the kernels slowly"
        )
    return _triton_rows


@functools.cache
def checked_triton(device: torch.device, dtype: torch.dtype) -> RowOperations:
    """The Triton back end if it runs here and agrees with the torch one, which stands in if not."""
    try:
        kernels = _triton(device)
        for layout in _ROW_LAYOUTS:
            torch.testing.assert_close(
                _exercise(kernels, *layout, device, dtype),
                _exercise(_torch_rows, *layout, device, dtype),
                rtol=max(1e-4, 2 * torch.finfo(dtype).eps),
                atol=1e-5,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compilers and drivers raise many unrelated types.
        warnings.warn(
            f"fusedloss is using its slower torch back end on {device}, because the Triton kernels "
            f"failed their first check there. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return _torch_rows
    return kernels


def _exercise(
    operations: RowOperations,
    vocabulary: int,
    stride: int,
    device: torch.device,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    rows = 4
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(2, rows, stride, generator=generator, dtype=torch.float32, device="cpu")
    noise = noise.to(device) * 2
    logits, teacher = noise[..., :vocabulary]
    overwritten, narrow_teacher = noise.to(dtype, copy=True)[..., :vocabulary]
    gradients = torch.zeros_like(noise, dtype=dtype)[..., :vocabulary]
    labels = torch.arange(rows, device=device) * (vocabulary // rows)
    codes = operations.sample(logits, 1.0, *hash_keys(NoiseKey(0), 1, rows, vocabulary, device))
    jeffrey, bridge = Divergence(1.5, 0.5, 0.5), Divergence(1.0, 1.0, 0.0, bridge=True)
    capped = CrossEntropy(0.1, 30.0)
    pairs = torch.stack([labels, logits.argmax(1)], dim=1)
    uniform = torch.linspace(0.05, 0.95, 2 * rows, device=device).view(rows, 2)
    codes = torch.cat([codes, operations.jump(logits, pairs, uniform, Jump(3.0, 0.1))])
    return {
        "divergence": operations.divergence(logits, teacher, jeffrey, gradients[0], 1.0),
        "cross-entropy": operations.cross_entropy(logits, labels, capped, gradients[1], 1.0),
        "gradients": gradients,
        "in place": operations.divergence(overwritten, narrow_teacher, bridge, overwritten, 1.0),
        "gradient in place": overwritten,
        # One-hot, so that a neighbouring code does not pass as close.
        "samples": codes[:, None] == torch.arange(vocabulary, device=device),
    }
