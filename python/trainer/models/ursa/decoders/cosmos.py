"""The Cosmos FSQ video decoder: a causal 3D convolutional network over Haar wavelet bands."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.config.schema import Count, Whole
from trainer.models.ursa.decoders.blocks import (
    NORM_EPSILON,
    Attention,
    Decoder,
    DecoderConfig,
    Layers,
    Stage,
    Trunk,
    residuals,
)

_LEVELS = (8, 8, 8, 5, 5, 5)
_HAAR_ROUNDS = 2


@dataclass(frozen=True, kw_only=True)
class CosmosConfig(DecoderConfig):
    temporal_stride: Count = 4
    spatial_stride: Count = 8
    patch_size: Count = 4
    block_out_channels: list[Count] = field(default_factory=lambda: [128, 256, 512, 512])
    layers_per_block: Whole = 2
    latent_channels: Count = 16


class CosmosDecoder(Decoder):
    config_type = CosmosConfig
    native_grid = (13, 40, 64)

    def __init__(self, config: CosmosConfig) -> None:
        super().__init__(config)
        if (config.patch_size, config.temporal_stride, config.spatial_stride) != (4, 4, 8):
            raise ValueError("only patch_size 4 with strides 4 and 8 can be decoded.")
        layers = Layers(_FrameNorm, _space_then_time, _pointwise)
        widths = config.block_out_channels[:0:-1]
        stages = [
            Stage(
                residuals(widths[max(index - 1, 0)], width, config.layers_per_block + 1, layers),
                attentions=[],
                upsamplers=[_Upsampler(width)] if index == 0 else [],
            )
            for index, width in enumerate(widths)
        ]
        attention = nn.Sequential(
            Attention(widths[0], (3, 4), layers), Attention(widths[0], (2,), layers)
        )
        self.post_quant_conv = _pointwise(len(_LEVELS), config.latent_channels)
        channels = (config.latent_channels, 3 * 8**_HAAR_ROUNDS)
        self.decoder = Trunk(channels, (widths[0], widths[-1]), attention, stages, layers)

    def forward(self, codes: Tensor) -> Tensor:
        """All frames at once. Upstream's tiling would drop an incomplete last group of them."""
        x = self.decoder(self.post_quant_conv(fsq_vectors(codes)))
        for _ in range(_HAAR_ROUNDS):
            x = _inverse_haar(x)
        return x[:, :, 2**_HAAR_ROUNDS - 1 :]


def fsq_vectors(codes: Tensor) -> Tensor:
    """[B, 6, F, H, W]: a code's digits in mixed radix, each scaled to about [−1, 1]."""
    digits = []
    for level in _LEVELS:
        digits.append((codes % level - level // 2) / (level // 2))
        codes = codes // level
    return torch.stack(digits, dim=1)


def _inverse_haar(bands: Tensor) -> Tensor:
    """Eight groups of channels become twice the frames, rows and columns."""
    signs = bands.new_tensor([[1, 1], [1, -1]])
    grouped = bands.unflatten(1, (2, 2, 2, -1))
    pixels = torch.einsum("nabcKfhw,ap,bq,cr->nKfphqwr", grouped, signs, signs, signs)
    return pixels.flatten(6, 7).flatten(4, 5).flatten(2, 3)


class _FrameNorm(nn.GroupNorm):
    def __init__(self, width: int) -> None:
        super().__init__(1, width, NORM_EPSILON)

    def forward(self, x: Tensor) -> Tensor:
        frames = super().forward(x.transpose(1, 2).flatten(0, 1))
        return frames.unflatten(0, (len(x), -1)).transpose(1, 2)


class _CausalConvolution(nn.Conv3d):
    def __init__(self, width: int) -> None:
        super().__init__(width, width, (3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(F.pad(x, (0, 0, 0, 0, 2, 0), mode="replicate"))


class _Upsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv2, self.conv3 = _spatial(width, width), _pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=(1, 2, 2))
        return self.conv3(x + self.conv2(x))


_spatial = partial(nn.Conv3d, kernel_size=(1, 3, 3), padding=(0, 1, 1))
_pointwise = partial(nn.Conv3d, kernel_size=1)


def _space_then_time(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_spatial(inputs, outputs), _CausalConvolution(outputs))
