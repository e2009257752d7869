"""URSA's transformer: Qwen3's layers, with unmasked attention and rotary positions in 3D.

Modules are named as in URSA's checkpoints, so a state dict needs no translation.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.compute import attention
from trainer.io.locations import locate_model
from trainer.io.weights import StoredWeights, materialize
from trainer.models.config_file import read_config
from trainer.models.head import Head
from trainer.models.lora import AdaptableLinear
from trainer.models.ursa.config import HEAD_WIDTH, NORM_EPSILON, TransformerConfig

# Cosines and signed sines, each [length, 1, HEAD_WIDTH] in fp32.
Rotation = tuple[Tensor, Tensor]

_PAIRS = HEAD_WIDTH // 2
# Up to this length, a CPU's fused attention in bf16 is much slower than two plain products.
_SHORT = 256


def positions(prompt_length: int, grid: Sequence[int], device: torch.device) -> Tensor:
    """Return positions [length, 3]. Text advances on all axes; video time starts after it."""
    text = torch.arange(prompt_length + 1, device=device)[:, None].expand(-1, 3)
    frames, rows, columns = (torch.arange(size, device=device) for size in grid)
    return torch.cat([text, torch.cartesian_prod(frames + len(text), rows, columns)])


def rotation_table(
    prompt_length: int, grid: Sequence[int], theta: float, device: torch.device
) -> Rotation:
    pairs = torch.arange(_PAIRS, device=device)
    # Frequencies take the three axes in turn; the lowest sixteen are for rows and columns only.
    axes = torch.where(pairs < 48, pairs % 3, 1 + pairs % 2)
    frequencies = theta ** -(pairs.float() / _PAIRS)
    angles = positions(prompt_length, grid, device)[:, None, axes] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn channels j and j + 64 of x, [B, length, heads, HEAD_WIDTH], as a pair."""
    cos, signed_sin = rotation
    return torch.addcmul(x * cos, x.roll(_PAIRS, dims=-1), signed_sin).to(x.dtype)


class Branches(NamedTuple):
    """Hidden states [B, N, d] under the prompt and under the negative prompt, if they were run."""

    cond: Tensor | None
    uncond: Tensor | None


class URSA(nn.Module):
    """Predicts each clean code of a grid from a prompt and the noisy grid. It has no time input.

    `prompt_ids` are [B, P], padded on the left; `codes` are [B, frames, rows, columns].
    """

    def __init__(self, config: TransformerConfig) -> None:
        """Build on the meta device. Weights come from `from_pretrained` or from the engine."""
        super().__init__()
        self.config = config
        with torch.device("meta"):
            self.model = _Backbone(config)
            self.lm_head = Head(config.hidden_size, config.lm_head_size)

    @classmethod
    def from_pretrained(
        cls,
        folder: str | Path,
        *,
        device: torch.device | str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Load a checkpoint in URSA's layout, from a folder or a Hugging Face id."""
        component = locate_model(folder, only=["transformer/*"]) / "transformer"
        network = cls(read_config(TransformerConfig, component / "config.json"))
        weights = StoredWeights(component)
        weights.check(network)
        return materialize(network, weights.read, device, dtype)

    def visual_logits(self, prompt_ids: Tensor, codes: Tensor) -> Tensor:
        """Return logits [B, N, V], for the N codes in frame, row, column order."""
        if prompt_ids.ndim != 2 or codes.ndim != 4 or len(prompt_ids) != len(codes):
            raise ValueError(
                "expected prompt_ids [B, P] and codes [B, frames, rows, columns], "
                f"not {list(prompt_ids.shape)} and {list(codes.shape)}"
            )
        return self.lm_head(self.model(prompt_ids, codes))

    def branches(
        self, codes: Tensor, cond: Tensor | None, uncond: Tensor | None, adapter: str | None = None
    ) -> Branches:
        """Run the same codes under up to two sets of prompt ids, as one batch."""
        prompts = [ids for ids in (cond, uncond) if ids is not None]
        hidden = self.model(torch.cat(prompts), torch.cat([codes] * len(prompts)), adapter)
        parts = hidden.chunk(len(prompts))
        return Branches(None if cond is None else parts[0], None if uncond is None else parts[-1])

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def entries(self) -> Sequence[nn.Module]:
        return self.model, self.lm_head


class _Backbone(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.norm = _Norm(config.hidden_size)

    def forward(self, prompt_ids: Tensor, codes: Tensor, adapter: str | None = None) -> Tensor:
        config, (batch, prompt_length) = self.config, prompt_ids.shape
        begin_video = prompt_ids.new_full((batch, 1), config.bov_token_id)
        ids = torch.cat([prompt_ids, begin_video, codes.flatten(1) + config.lm_vocab_size], dim=1)
        x = self.embed_tokens(ids)
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rotation = rotation_table(prompt_length, codes.shape[1:], config.rope_theta, x.device)
        for layer in self.layers:
            x = layer(x, rotation, adapter)
        # Each code is predicted one place early, the first by the begin-of-video token.
        return self.norm(x[:, prompt_length:-1])


class _Layer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.input_layernorm = _Norm(config.hidden_size)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _Norm(config.hidden_size)
        self.mlp = _GatedMLP(config)

    def forward(self, x: Tensor, rotation: Rotation, adapter: str | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotation, adapter)
        return x + self.mlp(self.post_attention_layernorm(x), adapter)


class _Attention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.q_proj = AdaptableLinear(config.hidden_size, config.query_width)
        self.k_proj = AdaptableLinear(config.hidden_size, config.key_width)
        self.v_proj = AdaptableLinear(config.hidden_size, config.key_width)
        self.o_proj = AdaptableLinear(config.query_width, config.hidden_size)
        self.q_norm = _Norm(HEAD_WIDTH)
        self.k_norm = _Norm(HEAD_WIDTH)

    def forward(self, x: Tensor, rotation: Rotation, adapter: str | None) -> Tensor:
        q, k, v = (
            projection(x, adapter).unflatten(-1, (-1, HEAD_WIDTH))
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation)
        mixed = _attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.o_proj(mixed.transpose(1, 2).flatten(2), adapter)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend without a mask: URSA's code attends to the padding too, and the weights expect it."""
    if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] <= _SHORT:
        grouped = (q * HEAD_WIDTH**-0.5).reshape(*k.shape[:2], -1, HEAD_WIDTH)
        return ((grouped @ k.mT).softmax(-1) @ v).view(q.shape)
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    generation = torch.cuda.get_device_capability(q.device)[0]
    order = attention.long_sequence_order(k.shape[1], k.shape[2], generation)
    if q.dtype == torch.float32 or generation < 8 or order[0] == SDPBackend.EFFICIENT_ATTENTION:
        # The memory-efficient kernel will run, and it does not take grouped heads.
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
    with sdpa_kernel(order, set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1])


class _GatedMLP(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.gate_proj = AdaptableLinear(config.hidden_size, config.intermediate_size)
        self.up_proj = AdaptableLinear(config.hidden_size, config.intermediate_size)
        self.down_proj = AdaptableLinear(config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, adapter: str | None) -> Tensor:
        gated = F.silu(self.gate_proj(x, adapter)) * self.up_proj(x, adapter)
        return self.down_proj(gated, adapter)


class _Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        """RMS norm. PyTorch takes the statistics in fp32 whatever the type."""
        # CUDA's autocast would also make, and keep, an fp32 copy of x.
        with torch.autocast("cuda", enabled=False):
            return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), NORM_EPSILON).to(x.dtype)
