"""A decoder of our own for toy models, whose codes are simply colours."""

from dataclasses import dataclass

from torch import Tensor, nn

from trainer.config.schema import Count
from trainer.models.ursa.decoders.blocks import Decoder, DecoderConfig


@dataclass(frozen=True, kw_only=True)
class PaletteConfig(DecoderConfig):
    num_vq_embeddings: Count


class PaletteDecoder(Decoder):
    config_type = PaletteConfig
    native_grid = (1, 8, 8)

    def __init__(self, config: PaletteConfig) -> None:
        super().__init__(config)
        if (config.temporal_stride, config.spatial_stride) != (1, 1):
            raise ValueError("a palette has one code a pixel, so both strides must be 1.")
        self.colours = nn.Embedding(config.num_vq_embeddings, 3)

    def forward(self, codes: Tensor) -> Tensor:
        return self.colours(codes).movedim(-1, 1)
