"""The text model, as one stack of transformers' layers that both encodes and denoises.

transformers builds the two halves as separate modules with tied weights, though they differ only
in their masks and in one scalar a layer. With one stack nothing is tied: a layer is one sharding
unit and has one adapter. Keys and values go in and out as plain tensors, so a layer can be
recomputed, and gradients flow through them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.diffusion_gemma import modeling_diffusion_gemma as library

KeysValues = tuple[Tensor, Tensor]

# The position of padding, which no token comes after.
_NEVER = 2**40


class Context(NamedTuple):
    """The encoder's keys and values, and their positions."""

    layers: list[KeysValues]
    # [batch, slots]
    positions: Tensor

    def detach(self) -> "Context":
        layers = [(keys.detach(), values.detach()) for keys, values in self.layers]
        return Context(layers, self.positions)


class _OneUseCache:
    """Stands in for transformers' cache, which a recomputed layer would append to again."""

    def __init__(self, past: KeysValues | None) -> None:
        self.held = past

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> KeysValues:
        # Rotation made the keys fp32. Joining always copies, and FSDP warns of a view as an output.
        new = keys.to(values.dtype), values
        parts = [self.held, new] if self.held else [new]
        self.held = torch.cat([k for k, _ in parts], 2), torch.cat([v for _, v in parts], 2)
        return self.held


class _Layer(library.DiffusionGemmaEncoderTextLayer):
    def forward(
        self, hidden: Tensor, rotation: Any, mask: Tensor, past: KeysValues | None
    ) -> tuple[Tensor, KeysValues]:
        cache: Any = _OneUseCache(past)
        return super().forward(hidden, rotation, mask, None, cache), cache.held


class DiffusionGemma(nn.Module):
    """The text model, named as in transformers' decoder. The embedding table is also the head."""

    encoder_scalars: Tensor
    decoder_scalars: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.text_config = config
        width, depth = config.hidden_size, config.num_hidden_layers
        self.embed_tokens = library.DiffusionGemmaTextScaledWordEmbedding(
            config.vocab_size, width, config.pad_token_id, embed_scale=width**0.5
        )
        self.self_conditioning = library.DiffusionGemmaSelfConditioning(config)
        self.layers = nn.ModuleList(_Layer(config, index) for index in range(depth))
        self.norm = library.DiffusionGemmaRMSNorm(width, eps=config.rms_norm_eps)
        self.rotary_emb = library.DiffusionGemmaTextRotaryEmbedding(config)
        # Each half scales a layer's output in its own way, so the layers' own scalars stay at 1.
        self.register_buffer("encoder_scalars", torch.ones(depth))
        self.register_buffer("decoder_scalars", torch.ones(depth))

    @property
    def table(self) -> Tensor:
        return self.embed_tokens.weight

    @property
    def softcap(self) -> float:
        return self.text_config.final_logit_softcapping

    def encode(
        self, ids: Tensor, lengths: Tensor, after: tuple[Context, Tensor] | None = None
    ) -> tuple[Tensor, Context]:
        """Read right-padded `ids` causally, perhaps `after` a context, from a starting position."""
        past, starts = after or (None, torch.zeros_like(lengths))
        slots = torch.arange(ids.shape[1], device=ids.device)
        hidden, layers = self._run(self.embed_tokens(ids), starts, past, is_encoder=True)
        positions = (starts[:, None] + slots).masked_fill(slots >= lengths[:, None], _NEVER)
        if past:
            positions = torch.cat([past.positions, positions], 1)
        return hidden, Context(layers, positions)

    def denoise(self, canvas: Tensor, belief: Tensor, context: Context, starts: Tensor) -> Tensor:
        """Return the hidden states of a canvas, which sees itself and the context before it.

        `belief` is the mean of the table's rows under an earlier prediction, or under none.
        """
        signal = belief * self.embed_tokens.embed_scale.to(self.table.dtype)
        embedded = self.self_conditioning(self.embed_tokens(canvas).float(), signal)
        return self._run(embedded, starts, context, is_encoder=False)[0]

    def no_belief(self) -> Tensor:
        """Return the mean embedding, which is the belief that all-zero logits give."""
        return self.table.mean(0, dtype=torch.float32)

    def _run(
        self, embedded: Tensor, starts: Tensor, past: Context | None, *, is_encoder: bool
    ) -> tuple[Tensor, list[KeysValues]]:
        hidden, kinds = embedded.float(), self.text_config.layer_types
        positions = starts[:, None] + torch.arange(hidden.shape[1], device=hidden.device)
        masks = self._masks(positions, past, causal=is_encoder)
        rotations = {kind: self.rotary_emb(hidden, positions, kind) for kind in set(kinds)}
        scalars, kept = self.encoder_scalars if is_encoder else self.decoder_scalars, []
        for index, (layer, kind) in enumerate(zip(self.layers, kinds, strict=True)):
            earlier = past.layers[index] if past else None
            hidden, keys_values = layer(hidden, rotations[kind], masks[kind], earlier)
            hidden = hidden * scalars[index]
            if is_encoder:
                kept.append(keys_values)
        return self.norm(hidden), kept

    def _masks(self, positions: Tensor, past: Context | None, *, causal: bool) -> dict[str, Tensor]:
        """Return each kind of layer's mask [batch, 1, queries, keys], true for visible keys."""
        queries, keys = positions[:, None, :, None], positions[:, None, None, :]
        visible = (keys <= queries) | (not causal)
        if past:
            earlier = past.positions[:, None, None, :]
            is_before = (earlier < keys[..., :1]).expand(-1, -1, positions.shape[1], -1)
            visible, keys = torch.cat([is_before, visible], -1), torch.cat([earlier, keys], -1)
        is_near = (queries - keys).abs() < self.text_config.sliding_window
        return {"full_attention": visible, "sliding_attention": visible & is_near}
