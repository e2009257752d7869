"""The transformer's work and memory for one sequence, from its sizes alone."""

from dataclasses import dataclass
from typing import Any

# What a block keeps for its backward pass, in vectors of the model's width for each token.
_KEPT = 11
_KEPT_FOR_TRAINED_WEIGHTS = 9
_KEPT_BY_SECOND_ATTENTION = 6
# Norms of queries and keys keep their inputs in fp32, and their outputs.
_QK_NORM_FP32_VECTORS = 2

# So that `plan` needs no access to a gated repository.
PUBLISHED_CONFIGS = {
    "stabilityai/stable-diffusion-3.5-medium": {
        "num_layers": 24,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 384,
        "dual_attention_layers": list(range(13)),
        "qk_norm": "rms_norm",
    },
}


@dataclass(frozen=True)
class Footprint:
    config: Any
    # Of a latent.
    height: int
    width: int
    text_tokens: int

    @property
    def image_tokens(self) -> int:
        return self.height * self.width // self.config.patch_size**2

    @property
    def _tokens(self) -> int:
        return self.image_tokens + self.text_tokens

    @property
    def _model_width(self) -> int:
        return self.config.num_attention_heads * self.config.attention_head_dim

    @property
    def flops(self) -> int:
        """Of a forward pass through the blocks."""
        width, joint, image = self._model_width, self._tokens, self.image_tokens
        block = 24 * joint * width**2 + 4 * joint**2 * width
        second_attention = 8 * image * width**2 + 4 * image**2 * width
        dual = len(self.config.dual_attention_layers)
        return self.config.num_layers * block + dual * second_attention

    def activation_bytes(self, itemsize: int, checkpointing: bool, trains_all: bool) -> int:
        layers, dual = self.config.num_layers, len(self.config.dual_attention_layers)
        norms = 4 * _QK_NORM_FP32_VECTORS * bool(self.config.qk_norm)
        block = self._tokens * (itemsize * (_KEPT + _KEPT_FOR_TRAINED_WEIGHTS * trains_all) + norms)
        second_attention = self.image_tokens * (itemsize * _KEPT_BY_SECOND_ATTENTION + norms)
        if checkpointing:
            kept = layers * self._tokens * itemsize + block + min(dual, 1) * second_attention
        else:
            kept = layers * block + dual * second_attention
        return kept * self._model_width
