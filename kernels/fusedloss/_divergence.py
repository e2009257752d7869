"""Divergences between a teacher and a student: the guided KL and the DiMO bridge."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from fusedloss import _arguments as arguments
from fusedloss import _chunks as chunks
from fusedloss._backends import Backend, check_backend, select
from fusedloss._chunks import workspace
from fusedloss._heads import Head, guided_head, mix, operand_dtype, operands
from fusedloss._rows import Divergence

Direction = Literal["forward", "reverse", "jeffrey"]

# Guiding a chunk makes up to six fp32 copies of it.
_BYTES_PER_LOGIT = 24


def guided_kl(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    teacher_uncond: Tensor | None = None,
    student_uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    temperature: float = 1.0,
    token_weight: Tensor | None = None,
    direction: Direction = "forward",
    backend: Backend = "auto",
) -> Tensor:
    """Compute the KL divergence between a teacher's head and a student's, with guidance.

    It is T² · Σ w · KL(softmax(teacher / T) ‖ softmax(student / T)) / number of tokens.

    Args:
        student_hidden: [N, H] or [B, N, H].
        student_weight: [V, H].
        teacher_hidden: The same tokens, of any width. Nothing of the teacher's gets a gradient.
        teacher_weight: [V, the teacher's width].
        student_bias: [V], added to the student's logits.
        teacher_bias: The same for the teacher.
        teacher_uncond: Unconditional states u; the teacher becomes u + scale · (hidden − u).
        student_uncond: The same for the student. Both branches get a gradient.
        scale: A number, or [B]. It guides each side that has unconditional states.
        temperature: T, which divides both sides' logits.
        token_weight: w, each token's weight, which broadcasts to the tokens.
        direction: "reverse" swaps the two distributions, and "jeffrey" is the mean of both.
        backend: "auto", "triton" or "torch".
    """
    student, teacher = (student_hidden, student_weight), (teacher_hidden, teacher_weight)
    arguments.check_head("student_", *student, student_uncond)
    arguments.check_head("teacher_", *teacher, teacher_uncond, student)
    arguments.check_guided(
        "scale", scale, teacher_uncond=teacher_uncond, student_uncond=student_uncond
    )
    loss = _kl_settings(direction, temperature)
    head = guided_head(*student, student_bias, student_uncond, scale, bias_name="student_bias")
    compared = _frozen(*teacher, teacher_bias, teacher_uncond, scale, bias_name="teacher_bias")
    weights = arguments.token_weights(token_weight, student_hidden)
    return _mean_divergence(head, operand_dtype(*student), compared, None, loss, weights, backend)


def dimo_bridge(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    aux_hidden: Tensor,
    aux_weight: Tensor,
    *,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    aux_bias: Tensor | None = None,
    student_uncond: Tensor | None = None,
    student_scale: float | Tensor = 1.0,
    teacher_uncond: Tensor | None = None,
    teacher_scale: float | Tensor = 1.0,
    temperature: float = 1.0,
    forward_weight: float = 1.0,
    reverse_weight: float = 0.0,
    token_weight: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Give the student's logits the gradient of a divergence between the teacher and the aux.

    With p and a the softmaxes of the guided teacher and the aux at `temperature`,

        g = forward_weight · (a − p) + reverse_weight · a · (log a − log p − KL(a ‖ p)).

    The student's guided logits get the gradient w · g / number of tokens, and are never computed.
    The value, Σ w · ½‖g‖² / number of tokens, is only a diagnostic. Shapes are as in `guided_kl`.
    """
    student, teacher = (student_hidden, student_weight), (teacher_hidden, teacher_weight)
    arguments.check_head("student_", *student, student_uncond)
    arguments.check_head("teacher_", *teacher, teacher_uncond, student)
    arguments.check_head("aux_", aux_hidden, aux_weight, None, student)
    arguments.check_guided("student_scale", student_scale, student_uncond=student_uncond)
    arguments.check_guided("teacher_scale", teacher_scale, teacher_uncond=teacher_uncond)
    arguments.check_positive("temperature", temperature)
    arguments.check_finite("forward_weight", forward_weight)
    arguments.check_finite("reverse_weight", reverse_weight)
    names: dict[str, Any] = {"bias_name": "student_bias", "scale_name": "student_scale"}
    head = guided_head(*student, student_bias, student_uncond, student_scale, **names)
    names = {"bias_name": "teacher_bias", "scale_name": "teacher_scale"}
    compared = _frozen(*teacher, teacher_bias, teacher_uncond, teacher_scale, **names)
    aux = _frozen(aux_hidden, aux_weight, aux_bias, bias_name="aux_bias")
    loss = Divergence(temperature, forward_weight, reverse_weight, bridge=True)
    weights = arguments.token_weights(token_weight, student_hidden)
    return _mean_divergence(head, operand_dtype(*student), compared, aux, loss, weights, backend)


def _kl_settings(direction: str, temperature: float) -> Divergence:
    arguments.check_positive("temperature", temperature)
    reverse_shares = {"forward": 0.0, "reverse": 1.0, "jeffrey": 0.5}
    if direction not in reverse_shares:
        raise ValueError(f'direction must be "forward", "reverse" or "jeffrey", not {direction!r}')
    return Divergence(temperature, 1 - reverse_shares[direction], reverse_shares[direction])


def _frozen(hidden: Tensor, weight: Tensor, *rest: Any, **names: Any) -> Head:
    """Return `guided_head`'s result as matmul operands that get no gradient."""
    with torch.no_grad():
        head = guided_head(hidden, weight, *rest, **names)
    return operands(head, operand_dtype(hidden, weight))


def _mean_divergence(
    head: Head,
    dtype: torch.dtype,
    teacher: Head,
    aux: Head | None,
    loss: Divergence,
    token_weight: Tensor | None,
    backend: str,
) -> Tensor:
    """Compare the aux, or else the student's `head`, with the teacher."""
    check_backend(backend)
    student = operands(head, dtype)
    # The KL is multiplied by T², and its gradient is taken in logits / T.
    unit = 1.0 if loss.bridge else loss.temperature
    tokens = max(head.hidden.shape[0], 1)
    weights, factor = chunks.split_weights(
        token_weight, unit / tokens, head.hidden.shape[:1], student.weight
    )
    needs = chunks.needs_gradient(*head)
    compared = [*(aux or student), *teacher]
    values, *gradients = _divergence(*student, compared, needs, weights, *loss, backend)
    value = chunks.weighted_sum(values.clamp_min(0), token_weight) * (unit**2 / tokens)
    return chunks.attach_head(value, head, Head(*gradients), factor)


@torch.library.custom_op("fusedloss::divergence", mutates_args=())
def _divergence(
    hidden: Tensor,
    weight: Tensor,
    compared: list[Tensor],
    needs: list[bool],
    token_weight: Tensor | None,
    temperature: float,
    forward_weight: float,
    reverse_weight: float,
    bridge: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare two heads, the teacher last, and send the gradient through (hidden, weight)."""
    operations = select(backend, weight, *compared)
    loss = Divergence(temperature, forward_weight, reverse_weight, bridge)
    values, hidden_total, weight_total = _outputs(hidden, weight, compared, needs)
    backprop = chunks.Backprop(Head(hidden, weight), Head(hidden_total, weight_total), token_weight)
    for rows, (logits, teacher) in chunks.chunked_logits(Head(*compared[:2]), Head(*compared[2:])):
        gradient = backprop.buffer(logits)
        values[rows] = operations.divergence(logits, teacher, loss, gradient, backprop.gain)
        backprop.add(rows, gradient)
    backprop.close()
    return values, hidden_total, weight_total


@_divergence.register_fake
def _outputs(
    hidden: Tensor, weight: Tensor, compared: list[Tensor], needs: list[bool], *settings: object
) -> tuple[Tensor, Tensor, Tensor]:
    values = hidden.new_empty(hidden.shape[0], dtype=arguments.wide_dtype(*compared))
    return values, *chunks.gradient_buffers(Head(hidden, weight), needs)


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
    """Compute `guided_kl` from logits, [N, V] or [B, N, V], unconditional inputs included.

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
    loss = _kl_settings(direction, temperature)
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
    """Return each token's guidance scale, [tokens, 1]."""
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
    values, gradient = _logit_outputs(student, teacher, scales, needs_gradient, widen)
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
def _logit_outputs(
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
