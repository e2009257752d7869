"""The guided KL on logits that already exist, as behind a soft cap."""

import math

import torch
from torch import Tensor

from fusedloss import _arguments as arguments
from fusedloss import _chunks as chunks
from fusedloss._backends import Backend, check_backend, select
from fusedloss._divergence import Direction, kl_settings
from fusedloss._heads import mix
from fusedloss._memory import workspace
from fusedloss._rows import Divergence

# Guiding a chunk makes up to six fp32 copies of it.
_BYTES_PER_LOGIT = 24


def guided_kl_from_logits(
    student_logits: Tensor,
    teacher_logits: Tensor,
    *,
    teacher_uncond: Tensor | None = None,
    student_uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    temperature: float = 1.0,
    token_weight: Tensor | None = None,
    direction: Direction = "forward",
    backend: Backend = "auto",
) -> Tensor:
    """`guided_kl` for logits, [N, V] or [B, N, V]. The unconditional inputs are logits too.

    A code whose conditional logit is −inf stays ruled out under guidance.
    """
    arguments.check_rows("student_logits", student_logits, "student_uncond", student_uncond)
    arguments.check_rows(
        "teacher_logits", teacher_logits, "teacher_uncond", teacher_uncond, student_logits
    )
    arguments.check_vocabulary("teacher_logits", teacher_logits.shape[-1], student_logits.shape[-1])
    check_backend(backend)
    arguments.check_guided(
        "scale", scale, teacher_uncond=teacher_uncond, student_uncond=student_uncond
    )
    loss = kl_settings(direction, temperature)
    weights = arguments.token_weights(token_weight, student_logits)
    dtype = arguments.wide_dtype(student_logits, teacher_logits)
    scales = _token_scales(scale, student_logits, dtype)
    student = _branches(student_logits, student_uncond)
    teacher = _branches(teacher_logits, teacher_uncond)
    needed = any(chunks.needs_gradient(*student))
    # A reverse gradient grows with the gap between logits, and a mask of −10⁴ overflows fp16.
    widen = student_logits.dtype == torch.float16 and loss.reverse_weight != 0
    with torch.no_grad():
        values, gradient = _logit_kl(
            student, teacher, scales, needed, widen, weights, *loss[:3], backend
        )

    tokens = max(values.shape[0], 1)
    value = chunks.weighted_sum(values.clamp_min(0), weights) * (temperature**2 / tokens)
    factor: Tensor | float = temperature / tokens / chunks.gradient_gain(gradient.dtype)
    if weights is not None:
        factor = weights[:, None] * factor
    if student_uncond is None:
        return chunks.attach(value, student[0], gradient, factor)
    value = chunks.attach(value, student[0], gradient, factor * scales, shared=True)
    return chunks.attach(value, student[1], gradient, factor * (1 - scales), shared=True)


def _branches(cond: Tensor, uncond: Tensor | None) -> list[Tensor]:
    return [logits.flatten(0, -2) for logits in (cond, uncond) if logits is not None]


def _token_scales(scale: float | Tensor, logits: Tensor, dtype: torch.dtype) -> Tensor:
    """The scale of each token, [tokens, 1]."""
    if isinstance(scale, Tensor):
        arguments.check_constant("scale", scale)
    ones = logits.new_ones(*logits.shape[:-1], 1, dtype=dtype)
    return (ones * arguments.sample_scale("scale", scale, logits)).to(dtype).flatten(0, -2)


@torch.library.custom_op("fusedloss::logit_kl", mutates_args=())
def _logit_kl(
    student: list[Tensor],
    teacher: list[Tensor],
    scales: Tensor,
    needs_gradient: bool,
    widen: bool,
    token_weight: Tensor | None,
    temperature: float,
    forward_weight: float,
    reverse_weight: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    values, gradient = _outputs(student, teacher, scales, needs_gradient, widen)
    operations = select(backend, gradient, *student, *teacher)
    loss = Divergence(temperature, forward_weight, reverse_weight)
    tokens, vocabulary = student[0].shape
    step = chunks.chunk_rows(scales.device, vocabulary, 0, _BYTES_PER_LOGIT)
    for start in range(0, tokens, step):
        rows = slice(start, start + step)
        logits = _guided(scales[rows], *(branch[rows] for branch in student))
        values[rows] = operations.divergence(
            logits.to(scales.dtype) if widen else logits,
            _guided(scales[rows], *(branch[rows] for branch in teacher)),
            loss,
            gradient[rows] if needs_gradient else None,
            chunks.gradient_gain(gradient.dtype),
        )
    if needs_gradient and token_weight is not None:
        # Padding is often all −inf, and its NaNs would survive a multiplication by zero.
        gradient.masked_fill_(token_weight[:, None] == 0, 0)
    return values, gradient


@_logit_kl.register_fake
def _outputs(
    student: list[Tensor],
    teacher: list[Tensor],
    scales: Tensor,
    needs_gradient: bool,
    widen: bool,
    *settings: object,
) -> tuple[Tensor, Tensor]:
    shape = student[0].shape if needs_gradient else (0, 0)
    gradient = workspace(shape, torch.float32 if widen else student[0].dtype, scales.device)
    return scales.new_empty(scales.shape[0]), gradient


def _guided(scales: Tensor, cond: Tensor, uncond: Tensor | None = None) -> Tensor:
    if uncond is None:
        return cond
    mixed = mix(uncond.to(scales.dtype), cond.to(scales.dtype), scales)
    if mixed.is_cpu and mixed.sum().isfinite():  # No code is ruled out.
        return mixed
    return torch.where((cond == -math.inf) | (scales == 1), cond, mixed)
