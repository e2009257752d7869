"""The chunk loop that every operation and both back ends share.

A loss computes its gradients in the forward pass, while each chunk's logits are at hand. That
saves recomputing them, and leaves the backward pass with one multiplication and no need for any
weight, which FSDP may have freed by then.
"""

import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedloss._arguments import wide_dtype
from fusedloss._heads import ROW_ALIGNMENT, Head, matmul
from fusedloss._torch_private import keeps_graph

# The tokens of one chunk: a run of them, or their indices.
Rows = slice | Tensor

_GPU_WORKSPACE_BYTES = 1 << 30
_CPU_WORKSPACE_BYTES = 256 << 20

_HUGE_PAGE_BYTES = 2 << 20


def chunk_rows(device: torch.device, vocabulary: int, width: int, bytes_per_logit: int) -> int:
    """Return how many tokens' logits may exist at once."""
    if device.type == "cuda":
        rows = _GPU_WORKSPACE_BYTES // (vocabulary * bytes_per_logit)
    else:
        # Each chunk reads the whole weight, which costs little once its logits are several
        # times as large. Beyond that, a larger chunk only leaves the cache.
        wanted = max(4 * width, (1 << 21) // vocabulary)
        rows = min(wanted, _CPU_WORKSPACE_BYTES // (vocabulary * bytes_per_logit))
    tile = 128 if rows >= 128 else 8
    return max(rows - rows % tile, 1)


def logits_bytes(
    tokens: int,
    vocabulary: int,
    width: int,
    *,
    heads: int = 1,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cuda",
) -> int:
    """Return the bytes that logits take in a loss over `heads` weights of [vocabulary, width].

    `dtype` is the weights'. Only the sizes are used, so `device` need not exist.
    """
    each = _bytes_per_logit(heads, dtype, torch.promote_types(dtype, torch.float32))
    return (
        min(tokens, chunk_rows(torch.device(device), vocabulary, width, each)) * vocabulary * each
    )


def _bytes_per_logit(heads: int, weight: torch.dtype, logit: torch.dtype) -> int:
    """Return the bytes per logit. A gradient overwrites its logit, unless it is narrower."""
    return heads * logit.itemsize + (weight.itemsize if weight.itemsize < logit.itemsize else 0)


def chunked_logits(
    *heads: Head, selected: Tensor | None = None
) -> Iterator[tuple[Rows, list[Tensor]]]:
    """Yield each chunk's tokens and every head's logits for them, in buffers that are reused."""
    hidden, weight = heads[0]
    dtype = wide_dtype(*(head.weight for head in heads))
    tokens = hidden.shape[0] if selected is None else selected.shape[0]
    vocabulary, width = weight.shape
    step = chunk_rows(
        weight.device, vocabulary, width, _bytes_per_logit(len(heads), weight.dtype, dtype)
    )
    buffers = [_logit_buffer(min(step, tokens), weight, dtype) for _ in heads]
    for start in range(0, tokens, step):
        stop = min(start + step, tokens)
        rows = slice(start, stop) if selected is None else selected[start:stop]
        yield (
            rows,
            [
                matmul(head.hidden[rows], head.weight.T, buffer[: stop - start])
                for head, buffer in zip(heads, buffers, strict=True)
            ],
        )


def _logit_buffer(rows: int, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate [rows, vocabulary] logits, with aligned rows if the weight is 16-bit."""
    vocabulary = weight.shape[0]
    padding = -vocabulary % ROW_ALIGNMENT if weight.itemsize == 2 else 0
    return workspace((rows, vocabulary + padding), dtype, weight.device)[:, :vocabulary]


def gradient_gain(dtype: torch.dtype) -> float:
    """Return the scale of stored logit gradients, which keeps fp16 from underflowing."""
    return 256.0 if dtype == torch.float16 else 1.0


def gradient_buffers(head: Head, needs: list[bool]) -> Head:
    """Allocate the gradients that `Backprop` fills. One that is not needed is empty."""
    dtype = wide_dtype(head.weight)
    hidden, weight = (
        workspace(tensor.shape if needed else (0, 0), dtype, tensor.device)
        for tensor, needed in zip(head, needs, strict=True)
    )
    return Head(hidden.zero_(), weight)


class Backprop:
    """Carries each chunk's logit gradient through the head, into `totals`.

    With few tokens, a pass over the weight's gradient costs as much as a matmul. So the first
    chunk overwrites it, and only `close` ever writes zeros.
    """

    def __init__(self, head: Head, totals: Head, token_weight: Tensor | None) -> None:
        self._head = head
        self._totals = totals
        self._token_weight = token_weight
        self._buffer: Tensor | None = None
        self._has_begun = False
        self.gain = gradient_gain(head.weight.dtype)

    def buffer(self, logits: Tensor) -> Tensor | None:
        """Return the buffer for the gradient of `logits`, or None if none is needed."""
        if not (self._totals.hidden.numel() or self._totals.weight.numel()):
            return None
        weight = self._head.weight
        if logits.dtype == weight.dtype:
            return logits
        if self._buffer is None:
            self._buffer = _logit_buffer(logits.shape[0], weight, weight.dtype)
        return self._buffer[: logits.shape[0]]

    def add(self, rows: Rows, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        # Token weights scale the [tokens, width] side, which is far smaller than the logits.
        factor = None if self._token_weight is None else self._token_weight[rows, None]
        if self._totals.hidden.numel():
            self._add_to_hidden(rows, gradient, factor)
        if self._totals.weight.numel():
            hidden = self._head.hidden[rows]
            if factor is not None:
                hidden = (hidden * factor).to(hidden.dtype)
            matmul(
                gradient.T,
                hidden,
                self._totals.weight,
                accumulate=self._has_begun,
                alpha=1 / self.gain,
            )
        self._has_begun = True

    def close(self) -> None:
        if not self._has_begun:
            self._totals.weight.zero_()

    def _add_to_hidden(self, rows: Rows, gradient: Tensor, factor: Tensor | None) -> None:
        total = self._totals.hidden
        part = total.new_empty(gradient.shape[0], total.shape[1])
        matmul(gradient, self._head.weight, part, alpha=1 / self.gain)
        if factor is not None:
            part.mul_(factor)
        if isinstance(rows, slice):
            total[rows].add_(part)
        else:
            total.index_add_(0, rows, part)


def normalised(token_weight: Tensor | None) -> tuple[Tensor | None, Tensor | float]:
    """Split token weights into ones of at most 1, which fp16 operands can carry, and a factor."""
    if token_weight is None or token_weight.numel() == 0:
        return token_weight, 1.0
    largest = token_weight.abs().amax().clamp_min(1e-30)
    return token_weight / largest, largest


def split_weights(
    token_weight: Tensor | None, factor: Tensor | float, shape: torch.Size, operand: Tensor
) -> tuple[Tensor | None, Tensor | float]:
    """Split factor · token_weight into weights for the matmuls and a factor for backward."""
    if operand.itemsize > 2:
        return (operand.new_ones(shape) if token_weight is None else token_weight) * factor, 1.0
    weights, largest = normalised(token_weight)
    return weights, largest * factor


def weighted_sum(values: Tensor, token_weight: Tensor | None) -> Tensor:
    """Return Σ w · value. A token of weight zero adds nothing, even if its value is infinite."""
    if token_weight is None:
        return values.sum()
    return torch.where(token_weight == 0, 0, values * token_weight).sum()


def needs_gradient(*tensors: Tensor) -> list[bool]:
    return [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]


def attach(
    value: Tensor, source: Tensor, gradient: Tensor, factor: Tensor | float, shared: bool = False
) -> Tensor:
    """Tell autograd that the gradient of the scalar `value` in `source` is factor · gradient.

    The backward pass may overwrite `gradient`, unless it is `shared` with another call.
    """
    if not (torch.is_grad_enabled() and source.requires_grad):
        return value
    if not isinstance(factor, Tensor):
        factor = value.new_ones(()) * factor
    attached: Tensor = _Attach.apply(value, source, gradient, factor, shared)
    return attached


def attach_head(value: Tensor, head: Head, gradients: Head, factor: Tensor | float) -> Tensor:
    value = attach(value, head.hidden, gradients.hidden, factor)
    return attach(value, head.weight, gradients.weight, factor)


def refuse_second_derivatives() -> None:
    """Raise under `create_graph=True`, where autograd would take our gradients for constants."""
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise RuntimeError("fusedloss has no second derivatives; do not use create_graph=True")


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, value: Tensor, source: Tensor, gradient: Tensor, factor: Tensor, shared: bool
    ) -> Tensor:
        ctx.save_for_backward(gradient, factor)
        ctx.dtype, ctx.shared = source.dtype, shared
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        refuse_second_derivatives()
        gradient, factor = ctx.saved_tensors
        # Scale first and round after, so that a loss scale still rescues fp16 gradients. A GPU
        # would round a factor without dimensions to the gradient's dtype.
        factor = torch.atleast_2d(upstream * factor)
        if not ctx.shared and gradient.dtype == ctx.dtype and _is_last_backward():
            _scale_(gradient, factor)
            return upstream, gradient, None, None, None
        result = workspace(gradient.shape, ctx.dtype, gradient.device)
        return upstream, torch.mul(gradient, factor, out=result), None, None, None


@torch.library.custom_op("fusedloss::scale_", mutates_args=["gradient"])
def _scale_(gradient: Tensor, factor: Tensor) -> None:
    """Scale a gradient in place. A CPU skips a factor of 1, since it can check without a sync."""
    if not (factor.is_cpu and (factor == 1).all()):
        gradient.mul_(factor)


def _is_last_backward() -> bool:
    """Return whether autograd frees saved tensors after this pass; False when compiling."""
    return not (torch.compiler.is_compiling() or keeps_graph())


def workspace(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate as `torch.empty` does, but ask Linux for huge pages, as NumPy does.

    Each call gets fresh pages, and faulting them in 4 KiB at a time takes four times as long.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:  # It has no memory yet.
        return tensor
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skip = -tensor.data_ptr() % _HUGE_PAGE_BYTES
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
        # Only advice: a kernel that declines leaves ordinary pages.
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor
