"""The row operations as launches of the Triton kernels."""

import contextlib
import warnings
from typing import Any

import torch
import triton
from torch import Tensor

from fusedloss import _triton_kernels as kernels
from fusedloss._rows import CrossEntropy, Divergence, Jump

# Triton settles this as it is imported, for its own functions as for ours.
INTERPRETED = not any(
    isinstance(function, triton.JITFunction) for function in (triton.language.sum, kernels.sample)
)

# Eight logits a thread leave registers for two programs on each multiprocessor. There
# must be at least one, or warps would share logits and one could read another's gradient.
BLOCK, WARPS = 2048, 8
# Given no limit, NVIDIA's assembler picks a lower one of its own, and sometimes spills to meet it.
_NVIDIA_OPTIONS = {"maxnreg": 128}
# The interpreter's time goes by blocks, whatever their size, so long rows take longer ones there.
_INTERPRETED_LONG_BLOCK = 16 * BLOCK


def divergence(
    logits: Tensor, teacher: Tensor, loss: Divergence, gradient: Tensor | None, gain: float
) -> Tensor:
    if logits.dtype != teacher.dtype:
        logits, teacher = logits.float(), teacher.float()
    logits, teacher = _dense_rows(logits), _dense_rows(teacher)
    target = logits if gradient is None else gradient
    values = logits.new_empty(logits.shape[0], dtype=torch.float32)
    _launch(
        kernels.divergence,
        logits,
        {"teacher_stride": teacher.stride(0), "gradient_stride": target.stride(0)},
        teacher_ptr=teacher,
        gradient_ptr=target,
        values_ptr=values,
        inverse_temperature=1 / loss.temperature,
        forward_weight=float(loss.forward_weight),
        reverse_weight=float(loss.reverse_weight),
        gain=gain,
        bridge=int(loss.bridge),
        write_gradient=int(gradient is not None),
    )
    return values


def cross_entropy(
    logits: Tensor, labels: Tensor, loss: CrossEntropy, gradient: Tensor | None, gain: float
) -> Tensor:
    target = logits if gradient is None else gradient
    values = logits.new_empty(logits.shape[0])
    _launch(
        kernels.cross_entropy,
        logits,
        {"gradient_stride": target.stride(0)},
        labels_ptr=labels.contiguous(),
        gradient_ptr=target,
        values_ptr=values,
        smoothing=float(loss.label_smoothing),
        softcap=float(loss.softcap or 0),
        gain=gain,
        write_gradient=int(gradient is not None),
    )
    return values


def sample(logits: Tensor, temperature: float, token_keys: Tensor, counter_keys: Tensor) -> Tensor:
    codes = logits.new_empty(logits.shape[0], dtype=torch.int64)
    _launch(
        kernels.sample,
        logits,
        {},
        token_keys_ptr=token_keys,
        counter_keys_ptr=counter_keys,
        codes_ptr=codes,
        inverse_temperature=1 / temperature,
    )
    return codes


def jump(nearness: Tensor, pairs: Tensor, uniform: Tensor, step: Jump) -> Tensor:
    moved = pairs.new_empty(pairs.shape[0])
    _launch(
        kernels.jump,
        nearness,
        {},
        pairs_ptr=pairs,
        uniform_ptr=uniform,
        moved_ptr=moved,
        beta=float(step.beta),
        beta_step=float(step.beta_step),
        corrected=int(step.corrected),
    )
    return moved


def _dense_rows(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()


def _launch(
    kernel: Any, logits: Tensor, strides: dict[str, int], **arguments: Tensor | float
) -> None:
    rows, vocabulary = logits.shape
    sizes = {"vocabulary": vocabulary, "logits_stride": logits.stride(0), **strides}
    unit = 1 if any(size % 16 for size in sizes.values()) else 16
    sizes = {name: size // unit for name, size in sizes.items()}
    if INTERPRETED:  # With NumPy 2.4, Triton 3.6's interpreter can loop only up to a constant.
        sizes["vocabulary"] = triton.language.constexpr(sizes["vocabulary"])
    long = INTERPRETED and vocabulary > _INTERPRETED_LONG_BLOCK
    # The interpreter computes with NumPy, which warns of NaNs in lanes that are then masked.
    quiet = warnings.catch_warnings(action="ignore") if INTERPRETED else contextlib.nullcontext()
    with torch.cuda.device_of(logits), quiet:
        target = None if INTERPRETED else triton.runtime.driver.active.get_current_target()
        kernel[(rows,)](
            logits_ptr=logits,
            **sizes,
            **arguments,
            UNIT=unit,
            BLOCK=_INTERPRETED_LONG_BLOCK if long else BLOCK,
            num_warps=WARPS,
            enable_fp_fusion=True,  # Triton's default depends on its version.
            **(_NVIDIA_OPTIONS if target and target.backend == "cuda" else {}),
        )
