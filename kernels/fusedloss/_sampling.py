"""Sampling from a guided linear head."""

import torch
from torch import Tensor

from fusedloss import _arguments as arguments
from fusedloss._backends import Backend, check_backend, select
from fusedloss._chunks import chunked_logits
from fusedloss._heads import Head, guided_head, operand_dtype, operands, unrounded, with_bias
from fusedloss._noise import NoiseKey, hash_keys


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
    """Draw one int64 code a token from softmax(guided hidden @ weight.T / temperature).

    The noise depends only on `key` and the token's place, not on the batch or the back end.
    Outside autocast, fp32 heads up to 512 wide keep full precision even where TF32 is allowed.

    Args:
        hidden: [B, N, H], or [N, H] for one sample.
        weight: [V, H].
        key: Names the noise. The same key gives the same codes.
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
        head = with_bias(guided_head(hidden, weight, uncond, scale), bias)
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
    codes = _outputs(hidden)
    for rows, (logits,) in chunked_logits(head):
        codes[rows] = operations.sample(
            logits.to(dtype), temperature, token_keys[rows], counter_keys
        )
    return codes


@_sample.register_fake
def _outputs(hidden: Tensor, *settings: object) -> Tensor:
    return hidden.new_empty(hidden.shape[0], dtype=torch.int64)
