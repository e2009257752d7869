"""Sampling from a guided linear head, and the Euler step of discrete flow matching."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fusedloss import _arguments as arguments
from fusedloss._backends import Backend, check_backend, select
from fusedloss._chunks import chunked_logits
from fusedloss._heads import Head, guided_head, operand_dtype, operands, unrounded
from fusedloss._noise import NoiseKey, hash_keys
from fusedloss._rows import Jump


def guided_sample(
    hidden: Tensor,
    weight: Tensor,
    *,
    key: NoiseKey,
    bias: Tensor | None = None,
    uncond: Tensor | None = None,
    scale: float | Tensor = 1.0,
    temperature: float = 1.0,
    backend: Backend = "auto",
) -> Tensor:
    """Sample one int64 code per token from softmax(guided hidden @ weight.T / temperature).

    The noise depends only on `key` and the token's place, not on the batch or the back end.
    Outside autocast, fp32 heads up to 512 wide keep full precision even where TF32 is allowed.

    Args:
        hidden: [B, N, H], or [N, H] for one sample.
        weight: [V, H].
        key: Chooses the noise. The same key gives the same codes.
        bias: [V], added to the logits.
        uncond: Unconditional states u; the head then reads u + scale · (hidden − u).
        scale: A number, or [B].
        temperature: A positive number.
        backend: "auto", "triton" or "torch".
    """
    arguments.check_head("", hidden, weight, uncond)
    arguments.check_guided("scale", scale, uncond=uncond)
    arguments.check_positive("temperature", temperature)
    check_backend(backend)
    if not isinstance(key, NoiseKey):
        raise TypeError(
            f"key must be a fusedloss.NoiseKey, not {type(key).__name__}; pass NoiseKey(seed, step)"
        )
    with torch.no_grad():
        head = guided_head(hidden, weight, bias, uncond, scale)
        head = operands(head, operand_dtype(hidden, weight))
    samples = hidden.shape[0] if hidden.ndim == 3 else 1
    words = [key.seed, key.step, key.draw, key.first_sample]
    codes: Tensor = _sample(*head, samples, hidden.shape[-2], words, temperature, backend)
    return codes.view(hidden.shape[:-1])


@torch.library.custom_op("fusedloss::sample", mutates_args=())
def _sample(
    hidden: Tensor,
    weight: Tensor,
    samples: int,
    positions: int,
    key: list[int],
    temperature: float,
    backend: str,
) -> Tensor:
    operations = select(backend, weight)
    head, dtype = unrounded(Head(hidden, weight)), arguments.wide_dtype(weight)
    token_keys, counter_keys = hash_keys(
        NoiseKey(*key), samples, positions, weight.shape[0], weight.device
    )
    codes = _sample_outputs(hidden)
    for rows, (logits,) in chunked_logits(head):
        codes[rows] = operations.sample(
            logits.to(dtype), temperature, token_keys[rows], counter_keys
        )
    return codes


@_sample.register_fake
def _sample_outputs(hidden: Tensor, *settings: object) -> Tensor:
    return hidden.new_empty(hidden.shape[0], dtype=torch.int64)


def metric_jump(
    codes: Tensor,
    goals: Tensor,
    codebook: Tensor,
    uniform: Tensor,
    *,
    beta: float,
    beta_step: float,
    corrected: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Take one Euler step of discrete flow matching from `codes` towards `goals`, as int64.

    With d(x) the squared distance from the vector of x to that of the goal, a code c goes to x
    at the rate r(x) = softmax(−beta · d)(x) · max(0, d(c) − d(x)). It moves with probability
    1 − exp(−beta_step · Σ r), to an x drawn in proportion to r.

    Long steps of this kind lag behind the path. A `corrected` code (after GibbsTTS, arXiv
    2605.09386) instead moves with the probability that brings its expected d nearest to the
    path's: the mean of d under softmax(−(beta + beta_step) · d).

    Args:
        codes: Integers in [0, V), of any shape.
        goals: The codes to move towards, of the same shape.
        codebook: [V, D].
        uniform: Two numbers in [0, 1) per code, [..., 2]: whether it moves, and where.
        beta: The path's inverse temperature, at least 0.
        beta_step: How much `beta` grows in this step. URSA gives it to first order.
        corrected: Whether to choose the probability of a move in that second way.
        backend: "auto", "triton" or "torch".
    """
    arguments.check_floats("codebook", codebook)
    if codebook.ndim != 2 or 0 in codebook.shape:
        raise ValueError(f"codebook has shape {list(codebook.shape)}; expected [vocabulary, width]")
    arguments.check_tensor("codes", codes)
    for name, integers in (("codes", codes), ("goals", goals)):
        arguments.check_labels(integers, codes.shape, codebook.device, name)
    arguments.check_floats("uniform", uniform, codebook.device)
    if uniform.shape != (*codes.shape, 2):
        raise ValueError(f"uniform has shape {list(uniform.shape)}; expected {[*codes.shape, 2]}")
    for name, number in (("beta", beta), ("beta_step", beta_step)):
        arguments.check_finite(name, number)
        if number < 0:
            raise ValueError(f"{name} must be at least 0, not {number}")
    check_backend(backend)
    dtype = arguments.wide_dtype(codebook)
    pairs = torch.stack([codes.flatten(), goals.flatten()], dim=1).long()
    draws = uniform.detach().reshape(-1, 2).to(dtype).contiguous()
    vectors = codebook.detach().to(dtype)
    moved: Tensor = _jump(pairs, vectors, draws, beta, beta_step, corrected, backend)
    return moved.view(codes.shape)


@torch.library.custom_op("fusedloss::jump", mutates_args=())
def _jump(
    pairs: Tensor,
    codebook: Tensor,
    uniform: Tensor,
    beta: float,
    beta_step: float,
    corrected: bool,
    backend: str,
) -> Tensor:
    operations = select(backend, codebook)
    # Up to a constant per row, −d(x) is [2 e_goal, −1] · [e_x, ‖e_x‖²]: a linear head.
    # Looking up both columns has torch refuse a code out of range before a kernel reads it.
    vectors, goal_vectors = F.embedding(pairs, codebook).unbind(1)
    hidden = F.pad(2 * goal_vectors, (0, 1), value=-1.0)
    weight = torch.cat([codebook, codebook.square().sum(1, keepdim=True)], dim=1)
    moved, step, selected = pairs[:, 0].clone(), Jump(beta, beta_step, corrected), None
    if codebook.is_cpu:  # A GPU would have to wait for their number.
        # Σ r is at most d(c), so the draw alone shows that many codes stay.
        distances = (vectors - goal_vectors).square().sum(1)
        most = distances.sign() if corrected else -torch.expm1(-beta_step * distances)
        selected = (uniform[:, 0] < most).nonzero()[:, 0]
    for rows, (nearness,) in chunked_logits(unrounded(Head(hidden, weight)), selected=selected):
        moved[rows] = operations.jump(nearness.to(codebook.dtype), pairs[rows], uniform[rows], step)
    return moved


@_jump.register_fake
def _jump_outputs(pairs: Tensor, *rest: object) -> Tensor:
    return pairs.new_empty(pairs.shape[0])
