"""The Cosmos FSQ video tokenizer: causal 3D convolutional networks over Haar wavelet bands."""

import itertools
import math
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
    Encoder,
    Layers,
    Stage,
    Trunk,
    pad_for_halving,
    residuals,
)

_LEVELS = (8, 8, 8, 5, 5, 5)
_HAAR_ROUNDS = 2
_BANDS = 3 * 8**_HAAR_ROUNDS
# The first frame fills a whole latent frame, with this many copies of itself.
_LEAD_IN = 2**_HAAR_ROUNDS - 1


@dataclass(frozen=True, kw_only=True)
class CosmosConfig(DecoderConfig):
    temporal_stride: Count = 4
    spatial_stride: Count = 8
    patch_size: Count = 4
    block_out_channels: list[Count] = field(default_factory=lambda: [128, 256, 512, 512])
    layers_per_block: Whole = 2
    latent_channels: Count = 16


class CosmosEncoder(Encoder):
    def __init__(self, config: CosmosConfig) -> None:
        super().__init__(config)
        _check_strides(config)
        widths = config.block_out_channels
        stages = [
            Stage(
                residuals(inputs, width, config.layers_per_block, _LAYERS),
                downsamplers=[_Downsampler(width)] if index == 0 else [],
            )
            for index, (inputs, width) in enumerate(itertools.pairwise(widths))
        ]
        channels, ends = (_BANDS, config.latent_channels), (widths[0], widths[-1])
        self.encoder = Trunk(channels, ends, _attention(widths[-1]), _LAYERS, down_blocks=stages)
        self.quant_conv = _pointwise(config.latent_channels, len(_LEVELS))

    def forward(self, pixels: Tensor) -> Tensor:
        """Encode all frames at once. URSA's tiling would repeat and drop latent frames."""
        x = F.pad(pixels, (0, 0, 0, 0, _LEAD_IN, 0), mode="replicate")
        for _ in range(_HAAR_ROUNDS):
            x = _haar(x)
        return _fsq_codes(self.quant_conv(self.encoder(x)))


class CosmosDecoder(Decoder):
    config_type = CosmosConfig
    native_grid = (13, 40, 64)

    def __init__(self, config: CosmosConfig) -> None:
        super().__init__(config)
        _check_strides(config)
        widths = config.block_out_channels[:0:-1]
        stages = [
            Stage(
                residuals(widths[max(index - 1, 0)], width, config.layers_per_block + 1, _LAYERS),
                upsamplers=[_Upsampler(width)] if index == 0 else [],
            )
            for index, width in enumerate(widths)
        ]
        self.post_quant_conv = _pointwise(len(_LEVELS), config.latent_channels)
        channels, ends = (config.latent_channels, _BANDS), (widths[0], widths[-1])
        self.decoder = Trunk(channels, ends, _attention(widths[0]), _LAYERS, up_blocks=stages)

    def forward(self, codes: Tensor) -> Tensor:
        """Decode all frames at once. URSA's tiling would drop an incomplete last group."""
        x = self.decoder(self.post_quant_conv(fsq_vectors(codes)))
        for _ in range(_HAAR_ROUNDS):
            x = _inverse_haar(x)
        return x[:, :, _LEAD_IN:]


def _check_strides(config: CosmosConfig) -> None:
    if (config.patch_size, config.temporal_stride, config.spatial_stride) != (4, 4, 8):
        raise ValueError("only patch_size 4 with strides 4 and 8 can be decoded.")


def _fsq_codes(latents: Tensor) -> Tensor:
    """Quantise latents: each of six channels is squashed, and rounded to a digit of the code."""
    codes, place = torch.zeros_like(latents[:, 0], dtype=torch.int64), 1
    for channel, level in zip(latents.unbind(1), _LEVELS, strict=True):
        reach, offset = 1.001 * (level - 1) / 2, 0.0 if level % 2 else 0.5
        squashed = reach * torch.tanh(channel + math.atanh(offset / reach)) - offset
        codes += place * (squashed.round().long() + level // 2)
        place *= level
    return codes


def fsq_vectors(codes: Tensor) -> Tensor:
    """Return the codes' mixed-radix digits [B, 6, F, H, W], each scaled to about [−1, 1]."""
    digits = []
    for level in _LEVELS:
        digits.append((codes % level - level // 2) / (level // 2))
        codes = codes // level
    return torch.stack(digits, dim=1)


def _haar(pixels: Tensor) -> Tensor:
    """Apply a Haar transform: half the frames, rows and columns, in eight groups of channels."""
    signs = pixels.new_tensor([[1, 1], [1, -1]]) / 2
    cubes = pixels.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    bands = torch.einsum("nKfphqwr,ap,bq,cr->nabcKfhw", cubes, signs, signs, signs)
    return bands.flatten(1, 4)


def _inverse_haar(bands: Tensor) -> Tensor:
    """Undo `_haar`: eight groups of channels become twice the frames, rows and columns."""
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


class _Downsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv3d(width, width, (1, 3, 3), stride=(1, 2, 2))
        self.conv3 = _pointwise(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(self.conv1(pad_for_halving(x)) + F.avg_pool3d(x, (1, 2, 2)))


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


_LAYERS = Layers(_FrameNorm, _space_then_time, _pointwise)


def _attention(width: int) -> nn.Module:
    """Build attention within each frame, and then among the frames of each position."""
    return nn.Sequential(Attention(width, (3, 4), _LAYERS), Attention(width, (2,), _LAYERS))
