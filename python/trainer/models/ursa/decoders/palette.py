"""A tokenizer of our own for toy models, whose codes are simply squares of pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.config.schema import Count
from trainer.models.ursa.decoders.blocks import Decoder, DecoderConfig, Encoder

_LUMA = (0.299, 0.587, 0.114)
# Videos store colour at half the resolution of brightness, which dims a thin coloured line.
_CHROMA_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class PaletteConfig(DecoderConfig):
    num_vq_embeddings: Count


class PaletteEncoder(Encoder):
    """Encodes each square of pixels as the nearest one in the palette.

    Codes that look the same stand for places, as the moving shapes' backdrop does: the n-th cell
    of a frame gets the n-th of them, counting round.
    """

    def __init__(self, config: PaletteConfig) -> None:
        super().__init__(config)
        self._side, self.colours = config.spatial_stride, _colours(config)

    def forward(self, pixels: Tensor) -> Tensor:
        squares = F.pixel_unshuffle(pixels.movedim(1, 2), self._side).movedim(2, -1)
        looks, look_of_code, counts = self.colours.weight.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        nearest = torch.cdist(_weighted(squares.flatten(2, 3)), _weighted(looks)).argmin(-1)
        cells = torch.arange(nearest.shape[-1], device=pixels.device)
        codes_by_look, starts = look_of_code.argsort(stable=True), counts.cumsum(0) - counts
        return codes_by_look[starts[nearest] + cells % counts[nearest]].view(squares.shape[:-1])


class PaletteDecoder(Decoder):
    config_type = PaletteConfig
    native_grid = (1, 8, 8)

    def __init__(self, config: PaletteConfig) -> None:
        super().__init__(config)
        self._side, self.colours = config.spatial_stride, _colours(config)

    def forward(self, codes: Tensor) -> Tensor:
        squares = self.colours(codes).movedim(-1, 2)
        return F.pixel_shuffle(squares, self._side).movedim(2, 1)


def _weighted(squares: Tensor) -> Tensor:
    """Return squares as their brightness, and a little of their colour."""
    channels = squares.unflatten(-1, (3, -1))
    luma = squares.new_tensor([_LUMA]) @ channels
    return torch.cat([luma, _CHROMA_WEIGHT * (channels - luma)], dim=-2).flatten(-2)


def _colours(config: PaletteConfig) -> nn.Embedding:
    """Build the palette. Each row is one square, in channel, row, column order."""
    if config.temporal_stride != 1:
        raise ValueError("a palette's codes last one frame, so temporal_stride must be 1.")
    return nn.Embedding(config.num_vq_embeddings, 3 * config.spatial_stride**2)
