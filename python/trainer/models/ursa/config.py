"""The transformer's sizes, and what they cost."""

from dataclasses import dataclass

from trainer.config.schema import Count, Positive, Whole
from trainer.errors import SettingError

# Frames, rows and columns of codes.
Grid = tuple[int, int, int]

# URSA's code fixes these two, whatever a config file says.
HEAD_WIDTH = 128
NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """`transformer/config.json`. The defaults are URSA's, those of the 1.7B video model."""

    hidden_size: Count = 2048
    intermediate_size: Count = 6144
    num_hidden_layers: Count = 28
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 8
    rope_theta: Positive = 1e6
    lm_vocab_size: Count = 151669
    lm_head_size: Count = 64000
    vocab_size: Count = 215669
    bov_token_id: Whole = 151652

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise SettingError("num_attention_heads", "must be a multiple of num_key_value_heads.")
        if self.vocab_size < self.lm_vocab_size + self.lm_head_size:
            raise SettingError("vocab_size", "must be at least lm_vocab_size + lm_head_size.")
        if self.bov_token_id >= self.vocab_size:
            raise SettingError("bov_token_id", "must be below vocab_size.")

    @property
    def query_width(self) -> int:
        return HEAD_WIDTH * self.num_attention_heads

    @property
    def key_width(self) -> int:
        return HEAD_WIDTH * self.num_key_value_heads

    def backbone_flops(self, length: int) -> int:
        """Count the FLOPs of one forward pass over one sequence."""
        widths = 2 * self.query_width + 2 * self.key_width + 3 * self.intermediate_size
        linear = self.num_hidden_layers * length * 2 * self.hidden_size * widths
        return linear + self.attention_flops(length)

    def backward_flops(self, length: int, trains_weights: bool) -> int:
        """Count backward FLOPs: twice the forward for attention, and for layers that train."""
        forward = self.backbone_flops(length)
        return forward + (forward if trains_weights else self.attention_flops(length))

    def attention_flops(self, length: int) -> int:
        return self.num_hidden_layers * 4 * length**2 * self.query_width

    def denoising_flops(self, length: int, codes: int, trains_weights: bool) -> int:
        """Count one sample's FLOPs, forward and backward, with the head."""
        backbone = self.backbone_flops(length) + self.backward_flops(length, trains_weights)
        return backbone + (2 + trains_weights) * self.head_flops(codes)

    def head_flops(self, tokens: int) -> int:
        """Count the FLOPs of one product with the head."""
        return 2 * tokens * self.hidden_size * self.lm_head_size
