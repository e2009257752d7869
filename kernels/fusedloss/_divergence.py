"""Divergences between a teacher and a student: the guided KL and the DiMO bridge."""

import math
from typing import Literal

import torch
from torch import Tensor

from fusedloss import _arguments as arguments
from fusedloss import _chunks as chunks
from fusedloss._backends import Backend, check_backend, select
from fusedloss._heads import Head, guided_head, mix, operand_dtype, operands
from fusedloss._rows import Divergence

Direction = Literal["forward", "reverse", "jeffrey"]


def guided_kl(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    teacher_uncond: Tensor | None = None,
    student_uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    temperature: float = 1.0,
    token_weight: Tensor | None = None,
    direction: Direction = "forward",
    backend: Backend = "auto",
) -> Tensor:
    """T² · Σ w · KL(softmax(teacher / T) ‖ softmax(student / T)) / number of tokens.

    Args:
        student_hidden: [N, H] or [B, N, H].
        student_weight: [V, H].
        teacher_hidden: The same tokens, of any width. Nothing of the teacher's gets a gradient.
        teacher_weight: [V, the teacher's width].
        teacher_uncond: Unconditional states u; the teacher becomes u + scale · (hidden − u).
        student_uncond: The same for the student. Both branches get a gradient.
        scale: A number, or [B]. It guides each side that has unconditional states.
        temperature: T.
        token_weight: w, which broadcasts to the tokens.
        direction: "reverse" swaps the two distributions, and "jeffrey" is the mean of both.
        backend: "auto", "triton" or "torch".
    """
    student = (student_hidden, student_weight)
    arguments.check_head("student_", *student, student_uncond)
    arguments.check_head("teacher_", teacher_hidden, teacher_weight, teacher_uncond, student)
    loss = _kl(direction, temperature, scale, teacher_uncond, student_uncond)
    head = guided_head(*student, student_uncond, scale)
    return _mean_divergence(
        head,
        operands(head, operand_dtype(*student)),
        _frozen(teacher_hidden, teacher_weight, teacher_uncond, scale, "scale"),
        None,
        loss,
        arguments.token_weights(token_weight, student_hidden),
        backend,
    )


def dimo_bridge(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    aux_hidden: Tensor,
    aux_weight: Tensor,
    *,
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
    """Inject into the student's logits the gradient of a divergence between teacher and aux.

    With p and a the softmaxes of the guided teacher and the aux at `temperature`,

        g = forward_weight · (a − p) + reverse_weight · a · (log a − log p − KL(a ‖ p)).

    The student's guided logits get the gradient w · g / number of tokens, and are never computed.
    The value, Σ w · ½‖g‖² / number of tokens, is only a diagnostic. Shapes are as in `guided_kl`.
    """
    student = (student_hidden, student_weight)
    arguments.check_head("student_", *student, student_uncond)
    arguments.check_head("teacher_", teacher_hidden, teacher_weight, teacher_uncond, student)
    arguments.check_head("aux_", aux_hidden, aux_weight, None, student)
    arguments.check_guided("student_scale", student_scale, "student_uncond", student_uncond)
    arguments.check_guided("teacher_scale", teacher_scale, "teacher_uncond", teacher_uncond)
    arguments.check_positive("temperature", temperature)
    for name, value in (("forward_weight", forward_weight), ("reverse_weight", reverse_weight)):
        if not -math.inf < value < math.inf:
            raise ValueError(f"{name} must be finite, not {value}")
    head = guided_head(*student, student_uncond, student_scale, "student_scale")
    return _mean_divergence(
        head,
        operands(head, operand_dtype(*student)),
        _frozen(teacher_hidden, teacher_weight, teacher_uncond, teacher_scale, "teacher_scale"),
        operands(guided_head(aux_hidden, aux_weight), operand_dtype(aux_hidden, aux_weight)),
        Divergence(temperature, forward_weight, reverse_weight, bridge=True),
        arguments.token_weights(token_weight, student_hidden),
        backend,
    )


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
    """`guided_kl` for logits that already exist, [N, V] or [B, N, V].

    A code whose conditional logit is −inf stays ruled out under guidance.
    """
    arguments.check_rows("student_logits", student_logits, "student_uncond", student_uncond)
    arguments.check_rows(
        "teacher_logits", teacher_logits, "teacher_uncond", teacher_uncond, student_logits
    )
    arguments.check_vocabulary("teacher_logits", teacher_logits.shape[-1], student_logits.shape[-1])
    check_backend(backend)
    loss = _kl(direction, temperature, scale, teacher_uncond, student_uncond)
    weights = arguments.token_weights(token_weight, student_logits)
    scale = arguments.sample_scale("scale", scale, student_logits)
    if isinstance(scale, Tensor):
        arguments.check_constant("scale", scale)
    dtype = arguments.wide_dtype(student_logits, teacher_logits)
    ones = torch.ones_like(student_logits[..., :1], dtype=dtype)
    scales = (ones * scale).flatten(0, -2)
    student, student_uncond, teacher, teacher_uncond = (
        logits if logits is None else logits.flatten(0, -2)
        for logits in (student_logits, student_uncond, teacher_logits, teacher_uncond)
    )
    assert student is not None
    sources = [student] if student_uncond is None else [student, student_uncond]
    needed = any(chunks.needs_gradient(*sources))
    with torch.no_grad():
        values, gradient = _logit_divergence(
            student,
            student_uncond,
            teacher,
            teacher_uncond,
            scales,
            weights,
            needed,
            *loss[:3],
            backend,
        )
    tokens = max(student.shape[0], 1)
    value = chunks.weighted_sum(values, weights) * (temperature**2 / tokens)
    factor = ones.flatten(0, -2) if weights is None else weights[:, None]
    factor = factor * (temperature / tokens / chunks.gradient_gain(student.dtype))
    if student_uncond is None:
        return chunks.attach(value, student, gradient, factor)
    value = chunks.attach(value, student, gradient, factor * scales)
    return chunks.attach(value, student_uncond, gradient, factor * (1 - scales))


def _kl(
    direction: str, temperature: float, scale: float | Tensor, *unconds: Tensor | None
) -> Divergence:
    arguments.check_guided("scale", scale, "teacher_uncond or student_uncond", *unconds)
    arguments.check_positive("temperature", temperature)
    reverse_shares = {"forward": 0.0, "reverse": 1.0, "jeffrey": 0.5}
    if direction not in reverse_shares:
        raise ValueError(f'direction must be "forward", "reverse" or "jeffrey", not {direction!r}')
    return Divergence(temperature, 1 - reverse_shares[direction], reverse_shares[direction])


def _frozen(
    hidden: Tensor, weight: Tensor, uncond: Tensor | None, scale: float | Tensor, scale_name: str
) -> Head:
    with torch.no_grad():
        head = guided_head(hidden, weight, uncond, scale, scale_name)
    return operands(head, operand_dtype(hidden, weight))


def _mean_divergence(
    head: Head,
    student: Head,
    teacher: Head,
    aux: Head | None,
    loss: Divergence,
    token_weight: Tensor | None,
    backend: str,
) -> Tensor:
    """`head` is the student as autograd knows it, and `student` as the matmuls read it."""
    check_backend(backend)
    weights, largest = chunks.normalised(token_weight)
    needs = chunks.needs_gradient(*head)
    values, *gradients = _divergence(
        *student, *teacher, *(aux or student), weights, needs, *loss, backend
    )
    # The KL is multiplied by T², and its gradient is taken in logits / T.
    unit = 1.0 if loss.bridge else loss.temperature
    tokens = max(values.shape[0], 1)
    value = chunks.weighted_sum(values, token_weight) * (unit**2 / tokens)
    return chunks.attach_head(value, head, Head(*gradients), largest * unit / tokens)


@torch.library.custom_op("fusedloss::divergence", mutates_args=())
def _divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    compared_hidden: Tensor,
    compared_weight: Tensor,
    token_weight: Tensor | None,
    needs: list[bool],
    temperature: float,
    forward_weight: float,
    reverse_weight: float,
    bridge: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compare one head with the teacher, and send the gradient through the student's head."""
    operations = select(backend, weight, teacher_weight, compared_weight)
    loss = Divergence(temperature, forward_weight, reverse_weight, bridge)
    student = Head(hidden, weight)
    heads = Head(compared_hidden, compared_weight), Head(teacher_hidden, teacher_weight)
    values, *totals = _divergence_outputs(hidden, weight, *heads[1], *heads[0], token_weight, needs)
    backprop = chunks.Backprop(student, Head(*totals), token_weight)
    for rows, (logits, teacher) in chunks.chunked_logits(*heads):
        gradient = backprop.buffer(logits)
        values[rows] = operations.divergence(logits, teacher, loss, gradient, backprop.gain)
        backprop.add(rows, gradient)
    return values, totals[0], totals[1]


@_divergence.register_fake
def _divergence_outputs(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    compared_hidden: Tensor,
    compared_weight: Tensor,
    token_weight: Tensor | None,
    needs: list[bool],
    *settings: object,
) -> tuple[Tensor, Tensor, Tensor]:
    dtype = arguments.wide_dtype(teacher_weight, compared_weight)
    values = hidden.new_empty(hidden.shape[0], dtype=dtype)
    return values, *chunks.zero_gradients(Head(hidden, weight), needs)


@torch.library.custom_op("fusedloss::logit_divergence", mutates_args=())
def _logit_divergence(
    student: Tensor,
    student_uncond: Tensor | None,
    teacher: Tensor,
    teacher_uncond: Tensor | None,
    scales: Tensor,
    token_weight: Tensor | None,
    needs_gradient: bool,
    temperature: float,
    forward_weight: float,
    reverse_weight: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    operations = select(backend, scales)
    loss = Divergence(temperature, forward_weight, reverse_weight)
    values = scales.new_empty(student.shape[0])
    gradient = student.new_empty(student.shape if needs_gradient else (0, 0))
    # Guiding makes a few fp32 copies of each chunk.
    step = chunks.chunk_rows(student.T[:, :1], bytes_per_logit=24)
    for start in range(0, student.shape[0], step):
        rows = slice(start, start + step)
        values[rows] = operations.divergence(
            _guided_logits(student, student_uncond, scales, rows),
            _guided_logits(teacher, teacher_uncond, scales, rows),
            loss,
            gradient[rows] if needs_gradient else None,
            chunks.gradient_gain(student.dtype),
        )
    if needs_gradient and token_weight is not None:
        # Padding is often all −inf, and its NaNs would survive a multiplication by zero.
        gradient.masked_fill_(token_weight[:, None] == 0, 0)
    return values, gradient


@_logit_divergence.register_fake
def _logit_divergence_outputs(
    student: Tensor,
    student_uncond: Tensor | None,
    teacher: Tensor,
    teacher_uncond: Tensor | None,
    scales: Tensor,
    token_weight: Tensor | None,
    needs_gradient: bool,
    *settings: object,
) -> tuple[Tensor, Tensor]:
    gradient = student.new_empty(student.shape if needs_gradient else (0, 0))
    return scales.new_empty(student.shape[0]), gradient


def _guided_logits(cond: Tensor, uncond: Tensor | None, scales: Tensor, rows: slice) -> Tensor:
    cond = cond[rows]
    if uncond is None:
        return cond.contiguous()
    mixed = mix(uncond[rows].to(scales.dtype), cond.to(scales.dtype), scales[rows])
    return torch.where((cond == -math.inf) | (scales[rows] == 1), cond, mixed).contiguous()
