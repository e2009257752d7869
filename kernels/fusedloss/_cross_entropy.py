"""Cross-entropy over one head, or over one head for each codebook."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from fusedloss import _arguments as arguments
from fusedloss import _chunks as chunks
from fusedloss._backends import Backend, check_backend, select
from fusedloss._heads import Head, guided_head, operand_dtype, operands
from fusedloss._rows import CrossEntropy
from fusedloss._torch_private import assert_on_device

# A CUDA graph cannot replay an operator that reads values on the host.
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,)
_UNLABELLED = -100


class CodebookLoss(NamedTuple):
    """The loss, with each codebook's summed cross-entropy and label count in this batch."""

    loss: Tensor
    sums: Tensor
    counts: Tensor


class _Settings(NamedTuple):
    ignore_index: int | None
    label_smoothing: float
    softcap: float | None
    backend: str


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    token_weight: Tensor | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """Compute the cross-entropy of hidden @ weight.T, with logits only for labelled tokens.

    Args:
        hidden: [N, H] or [B, N, H].
        weight: [V, H].
        labels: [N] or [B, N], each in [0, V) or `ignore_index`. They are not shifted.
        bias: [V], added to the logits.
        token_weight: Multiplies each token's loss, and broadcasts to the tokens.
        ignore_index: The label that marks a token to skip. With None, no token is skipped, and
            the call never waits for a GPU.
        label_smoothing: The share of the target that is spread evenly over the vocabulary.
        softcap: Replaces each logit z with softcap · tanh(z / softcap).
        reduction: "mean" divides by the number of labelled tokens, whatever their weights, and is
            0 if there are none. "none" gives each token's loss, and recomputes logits in backward.
        backend: "auto", "triton" or "torch".
    """
    arguments.check_head("", hidden, weight)
    arguments.check_labels(labels, hidden.shape[:-1], hidden.device)
    check_backend(backend)
    if ignore_index is not None:
        arguments.check_number("ignore_index", ignore_index, "an integer")
    arguments.check_number("label_smoothing", label_smoothing)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if softcap is not None:
        arguments.check_positive("softcap", softcap)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}')
    settings = _Settings(ignore_index, label_smoothing, softcap, backend)
    head = guided_head(hidden, weight, bias)
    weights = arguments.token_weights(token_weight, hidden)
    labels = labels.long()[None]
    if weights is not None:
        weights = _zero_where_ignored(weights[None], labels, ignore_index)
    if reduction == "none":
        values: Tensor = _PerToken.apply(*head, labels, operand_dtype(*head), settings)
        return (values if weights is None else values * weights).view(hidden.shape[:-1])
    if reduction == "sum":
        return _summed(head, labels, weights, settings)[0]
    count = (~_ignored(labels, ignore_index)).sum(dtype=arguments.wide_dtype(*head))
    return _summed(head, labels, weights, settings, count.clamp_min(1))[0]


@overload
def codebook_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    codebook_weights: Tensor | Sequence[float],
    *,
    bias: Tensor | None = None,
    counts: Tensor | None = None,
    return_stats: Literal[False] = False,
    backend: Backend = "auto",
) -> Tensor: ...


@overload
def codebook_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    codebook_weights: Tensor | Sequence[float],
    *,
    bias: Tensor | None = None,
    counts: Tensor | None = None,
    return_stats: Literal[True],
    backend: Backend = "auto",
) -> CodebookLoss: ...


def codebook_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    codebook_weights: Tensor | Sequence[float],
    *,
    bias: Tensor | None = None,
    counts: Tensor | None = None,
    return_stats: bool = False,
    backend: Backend = "auto",
) -> Tensor | CodebookLoss:
    """Compute the weighted mean of the cross-entropies of several codebooks.

    It is Σ_c (w_c / Σ w) · S_c / max(n_c, 1), for summed cross-entropies S and label counts n.
    Logits are computed only for labelled (position, codebook) pairs.

    Args:
        hidden: [B, L, H].
        weight: [C · V, H], one codebook's rows after another's.
        labels: [B, C, L], each in [0, V) or −100.
        codebook_weights: w, C numbers that need not add up to 1.
        bias: [C · V], added to the logits.
        counts: [C], used for n. With the counts of a whole optimiser step, the losses of its
            micro-batches and ranks add up to the loss of the step.
        return_stats: Return a `CodebookLoss`, which also has this batch's S and n.
        backend: "auto", "triton" or "torch".
    """
    arguments.check_head("", hidden, weight)
    check_backend(backend)
    if hidden.ndim != 3:
        raise ValueError(f"hidden has shape {list(hidden.shape)}; expected [batch, length, width]")
    shares = _codebook_shares(codebook_weights, hidden)
    codebooks = shares.shape[0]
    if weight.shape[0] % codebooks:
        raise ValueError(
            f"weight has {weight.shape[0]} rows, which do not split into {codebooks} codebooks"
        )
    arguments.check_tensor("labels", labels)
    if labels.ndim == 3 and labels.shape[1] != codebooks:
        raise ValueError(
            f"labels has shape {list(labels.shape)}, which as [batch, codebooks, length] has "
            f"{labels.shape[1]} codebooks, but codebook_weights has {codebooks}"
        )
    arguments.check_labels(labels, (hidden.shape[0], codebooks, hidden.shape[1]), hidden.device)
    labels = labels.long().transpose(0, 1)
    own_counts = (labels != _UNLABELLED).sum((1, 2))
    if counts is None:
        counts = own_counts
    arguments.check_tensor("counts", counts, hidden.device)
    if counts.shape != shares.shape:
        raise ValueError(f"counts has shape {list(counts.shape)}; expected [{codebooks}]")
    head = guided_head(hidden, weight, bias)
    factors = shares / torch.where(counts > 0, counts, 1).to(shares.dtype)
    weights = _zero_where_ignored(factors[:, None], labels, _UNLABELLED)
    loss, values = _summed(head, labels, weights, _Settings(_UNLABELLED, 0.0, None, backend))
    return CodebookLoss(loss, values.sum(1), own_counts) if return_stats else loss


def _codebook_shares(weights: Tensor | Sequence[float], hidden: Tensor) -> Tensor:
    if isinstance(weights, Tensor):
        arguments.check_constant("codebook_weights", weights)
    shares = torch.as_tensor(weights, dtype=arguments.wide_dtype(hidden), device=hidden.device)
    if shares.ndim != 1 or shares.shape[0] == 0:
        raise ValueError(f"codebook_weights has shape {list(shares.shape)}; expected [codebooks]")
    normalised: Tensor = _shares(shares)
    return normalised


# An operator, so that a compiled graph can hold a check of values.
@torch.library.custom_op("fusedloss::codebook_shares", mutates_args=(), tags=_READS_ON_HOST)
def _shares(weights: Tensor) -> Tensor:
    numbers = weights.tolist()
    if not (min(numbers) >= 0 and 0 < sum(numbers) < math.inf):
        raise ValueError(f"codebook_weights must be at least 0 and not all 0, not {numbers}")
    return weights / sum(numbers)


_shares.register_fake(lambda weights: torch.empty_like(weights))


def _ignored(labels: Tensor, ignore_index: int | None) -> Tensor:
    """Return the mask of unlabelled tokens, [codebooks, tokens]."""
    labels = labels.flatten(1)
    return (
        torch.zeros_like(labels, dtype=torch.bool)
        if ignore_index is None
        else labels == ignore_index
    )


def _zero_where_ignored(weights: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """Zero the weights of ignored tokens, whose 1 / 0 would spoil scaling by the largest."""
    return torch.where(_ignored(labels, ignore_index), 0, weights)


def _summed(
    head: Head,
    labels: Tensor,
    token_weight: Tensor | None,
    settings: _Settings,
    divisor: Tensor | int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the weighted sum, and the [codebooks, tokens] losses without gradients."""
    cast, needs = operands(head, operand_dtype(*head)), chunks.needs_gradient(*head)
    weights, factor = chunks.split_weights(
        token_weight, 1 / divisor, labels.flatten(1).shape, cast.weight
    )
    values, *gradients = _cross_entropy(*cast, labels, weights, needs, *settings)
    total = chunks.weighted_sum(values, token_weight) / divisor
    return chunks.attach_head(total, head, Head(*gradients), factor), values


class _PerToken(torch.autograd.Function):
    """Per-token losses. Backward recomputes logits, as it needs each token's upstream gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        dtype: torch.dtype,
        settings: _Settings,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, labels)
        ctx.dtype, ctx.settings = dtype, settings
        head = operands(Head(hidden, weight), dtype)
        values: Tensor = _cross_entropy(*head, labels, None, [False, False], *settings)[0]
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        chunks.refuse_second_derivatives()
        hidden, weight, labels = ctx.saved_tensors
        upstream = _zero_where_ignored(upstream, labels, ctx.settings.ignore_index)
        weights, largest = chunks.normalised(upstream)
        needs = list(ctx.needs_input_grad[:2])
        head = operands(Head(hidden, weight), ctx.dtype)
        _, *gradients = _cross_entropy(*head, labels, weights, needs, *ctx.settings)
        scaled = [g.mul_(largest) if n else None for g, n in zip(gradients, needs, strict=True)]
        return *scaled, None, None, None


@torch.library.custom_op("fusedloss::cross_entropy", mutates_args=(), tags=_READS_ON_HOST)
def _cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weight: Tensor | None,
    needs: list[bool],
    ignore_index: int | None,
    label_smoothing: float,
    softcap: float | None,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses and gradients. `labels` and `token_weight` have a row per codebook."""
    operations = select(backend, weight)
    loss = CrossEntropy(label_smoothing, softcap)
    values, hidden_total, weight_total = _outputs(hidden, weight, labels, token_weight, needs)
    vocabulary = weight.shape[0] // labels.shape[0]
    selections = _labelled_tokens(labels, vocabulary, ignore_index)
    for codebook, (targets, selected) in enumerate(zip(labels.flatten(1), selections, strict=True)):
        codes = slice(codebook * vocabulary, (codebook + 1) * vocabulary)
        head = Head(hidden, weight[codes])
        weights = None if token_weight is None else token_weight[codebook]
        backprop = chunks.Backprop(head, Head(hidden_total, weight_total[codes]), weights)
        for rows, (logits,) in chunks.chunked_logits(head, selected=selected):
            gradient = backprop.buffer(logits)
            values[codebook, rows] = operations.cross_entropy(
                logits, targets[rows], loss, gradient, backprop.gain
            )
            backprop.add(rows, gradient)
        backprop.close()
    return values, hidden_total, weight_total


@_cross_entropy.register_fake
def _outputs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weight: Tensor | None,
    needs: list[bool],
    *settings: object,
) -> tuple[Tensor, Tensor, Tensor]:
    values = hidden.new_zeros(labels.shape[0], hidden.shape[0], dtype=arguments.wide_dtype(weight))
    return values, *chunks.gradient_buffers(Head(hidden, weight), needs)


def _labelled_tokens(
    labels: Tensor, vocabulary: int, ignore_index: int | None
) -> list[Tensor | None]:
    """Return each codebook's labelled tokens, or None for all. This syncs the device once."""
    ignored = _ignored(labels, ignore_index)
    invalid = ((labels < 0) | (labels >= vocabulary)).flatten(1) & ~ignored
    allowed = f"in [0, {vocabulary})" + f" or {ignore_index}" * (ignore_index is not None)
    if ignore_index is None and labels.is_cuda:
        assert_on_device(~invalid.any(), f"labels must be {allowed}")
        return [None] * len(labels)
    *skipped, invalid_count = torch.cat([ignored.sum(1), invalid.sum()[None]]).tolist()
    if invalid_count:
        codebook, *token = invalid.view(labels.shape).nonzero()[0].tolist()
        place = f"token {token}" + (f" of codebook {codebook}" if labels.shape[0] > 1 else "")
        raise ValueError(
            f"labels must be {allowed}, but {place} has "
            f"{labels[codebook, *token].item()} ({invalid_count} in all are out of range)"
        )
    return [
        row.to(torch.uint8).argsort(stable=True)[:-count] if count else None
        for row, count in zip(ignored, skipped, strict=True)
    ]
