"""Attention within documents and in both directions, for any transformers backbone.

    model = AutoModel.from_config(config, attn_implementation=IMPLEMENTATION)
    model(inputs_embeds=..., attend=attention_within(document_ids, "sdpa", device))

transformers makes no mask for an implementation that it does not know, so none is ever causal.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AttentionInterface, PreTrainedModel

from trainer.errors import UserError
from trainer.io.terminal import log

IMPLEMENTATION = "within_documents"
PADDING = -1

Kernel = Literal["flex_attention", "flex_in_small_blocks", "sdpa", "eager"]
# The small blocks are for GPUs whose shared memory cannot hold the usual ones.
_FLEX_OPTIONS: dict[Kernel, dict[str, int] | None] = {
    "flex_attention": None,
    "flex_in_small_blocks": {f"BLOCK_{side}": 32 for side in ("M", "N", "M1", "N1", "M2", "N2")},
}
# Queries [B, heads, L, D], keys, values and the scale, to outputs shaped like the queries.
Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


def attention_within(document_ids: Tensor, kernel: Kernel, device: torch.device) -> Attend:
    """Build attention for `document_ids` [B, L], which are on the host and consecutive."""
    if kernel in _FLEX_OPTIONS:
        return _flex(document_ids.to(device), kernel)
    if kernel == "eager":
        return _eager(document_ids.to(device))
    if len(document_ids) == 1:
        return _one_call_a_document(document_ids[0].unique_consecutive(return_counts=True)[1])
    assert document_ids.max() == 0, "a batch is one pack, or rows of one document each"
    return _padded_rows((document_ids != PADDING).to(device))


def check_backbone(model: PreTrainedModel, origin: object) -> None:
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or not model.is_backend_compatible():
        raise UserError(
            f"{origin}: a {model.config.model_type} model has layers that cannot be made to attend "
            "in both directions within a document. Use a backbone such as Qwen3 or Llama."
        )


@functools.cache
def fastest_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> Kernel:
    """Return flex attention if a trial on this GPU and compiler succeeds, or else SDPA."""
    if device.type != "cuda":
        return "sdpa"
    for kernel in _FLEX_OPTIONS:
        try:
            _try_flex(kernel, torch.ones(1, 2, 256, head_width, device=device, dtype=dtype))
        except Exception as error:  # The compiler's, Triton's or the driver's own.
            cause = str(error).strip().partition("\n")[0]
        else:
            return kernel
    log.warning(f"This GPU cannot run flex attention ({cause}), so packs use SDPA.")
    return "sdpa"


@torch.enable_grad()
def _try_flex(kernel: Kernel, states: Tensor) -> None:
    attend = _flex(states.new_zeros(1, states.shape[2], dtype=torch.int32), kernel)
    attend(states.requires_grad_(), states, states, None).sum().backward()


def _flex(document_ids: Tensor, kernel: Kernel) -> Attend:
    def same_document(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return document_ids[row, query] == document_ids[row, key]

    rows, length = document_ids.shape
    blocks = create_block_mask(same_document, rows, None, length, length, document_ids.device)
    run: Any = _compiled_flex() if document_ids.is_cuda else flex_attention

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        # Some of its kernels share keys only among a power of two of heads.
        if query.shape[1] // key.shape[1] not in (1, 2, 4, 8, 16):
            key, value = _for_each_head(key, query), _for_each_head(value, query)
        return run(
            query,
            key,
            value,
            block_mask=blocks,
            scale=scale,
            enable_gqa=True,
            kernel_options=_FLEX_OPTIONS[kernel],
        )

    return attend


@functools.cache
def _compiled_flex() -> Callable[..., Any]:
    # Or the trial's other shape would leave training with a kernel for any shape, never tried.
    return torch.compile(flex_attention, dynamic=False)


def _one_call_a_document(counts: Tensor) -> Attend:
    """Attend to each document separately, which needs no mask and skips the cross terms."""
    lengths = counts.tolist()

    @torch.compiler.disable  # Every pack would be compiled anew.
    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        states = (query, _for_each_head(key, query), _for_each_head(value, query))
        documents = zip(*(part.split(lengths, dim=2) for part in states), strict=True)
        outputs = [F.scaled_dot_product_attention(q, k, v, scale=scale) for q, k, v in documents]
        return torch.cat(outputs, dim=2)

    return attend


def _padded_rows(is_real: Tensor) -> Attend:
    mask = is_real[:, None, None, :]
    return lambda query, key, value, scale: F.scaled_dot_product_attention(
        query, _for_each_head(key, query), _for_each_head(value, query), mask, scale=scale
    )


def _eager(document_ids: Tensor) -> Attend:
    apart = document_ids[:, None, :, None] != document_ids[:, None, None, :]

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        scores = query @ _for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
        weights = scores.masked_fill(apart, -torch.inf).softmax(-1, dtype=torch.float32)
        return weights.to(value.dtype) @ _for_each_head(value, query)

    return attend


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat keys or values per query head. SDPA's own grouping may build whole score matrices."""
    groups = query.shape[1] // shared.shape[1]
    return shared if groups == 1 else shared.repeat_interleave(groups, dim=1)


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attend: Attend,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise UserError(
            f"{type(module).__name__} caps or biases its attention scores, which is not supported. "
            "Use a backbone such as Qwen3 or Llama."
        )
    # Norms and rotations leave queries and keys in fp32, and autocast does not reach flex.
    output = attend(query.to(value.dtype), key.to(value.dtype), value, scaling)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _forward)
