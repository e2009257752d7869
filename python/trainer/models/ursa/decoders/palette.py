"""A decoder of our own for toy models, whose codes are simply squares of pixels."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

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
        if config.temporal_stride != 1:
            raise ValueError("a palette's codes last one frame, so temporal_stride must be 1.")
        self._side = config.spatial_stride
        # A row is one square, in channel, row, column order.
        self.colours = nn.Embedding(config.num_vq_embeddings, 3 * self._side**2)

    def forward(self, codes: Tensor) -> Tensor:
        squares = self.colours(codes).movedim(-1, 2)
        return F.pixel_shuffle(squares, self._side).movedim(2, 1)
