"""The IBQ image tokenizer, a VQGAN. It takes each frame on its own, in fp32."""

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

_LAYERS = Layers(
    norm=partial(nn.GroupNorm, 32, eps=NORM_EPSILON),
    convolution=partial(nn.Conv2d, kernel_size=3, padding=1),
    pointwise=partial(nn.Conv2d, kernel_size=1),
)
# A whole picture's scores against the codebook would take 2 GB.
_POSITIONS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class IBQConfig(DecoderConfig):
    spatial_stride: Count = 16
    block_out_channels: list[Count] = field(default_factory=lambda: [256, 256, 512, 512, 1024])
    layers_per_block: Whole = 4
    latent_channels: Count = 256
    vq_embed_dim: Count = 256
    num_vq_embeddings: Count = 131072
    attn_down_block: bool = True
    attn_up_block: bool = True
    _quantizer_name: str = "VQuantizer"


class IBQEncoder(Encoder):
    def __init__(self, config: IBQConfig) -> None:
        super().__init__(config)
        widths, depth = config.block_out_channels, config.layers_per_block
        last = len(widths) - 1
        if config._quantizer_name != "VQuantizer":
            raise ValueError(f"_quantizer_name is {config._quantizer_name}, not VQuantizer.")
        if (config.temporal_stride, config.spatial_stride) != (1, 2**last):
            raise ValueError(f"with {len(widths)} blocks, the strides must be 1 and {2**last}.")
        attention = partial(Attention, widths[-1], (2, 3), _LAYERS)
        stages = [
            Stage(
                residuals(widths[max(index - 1, 0)], width, depth, _LAYERS),
                attentions=[
                    attention() for _ in range(depth) if config.attn_down_block and index == last
                ],
                downsamplers=[_Downsampler(width)] if index < last else [],
            )
            for index, width in enumerate(widths)
        ]
        channels, ends = (3, config.latent_channels), (widths[0], widths[-1])
        self.encoder = Trunk(channels, ends, attention(), _LAYERS, down_blocks=stages)
        self.quant_conv = _LAYERS.pointwise(config.latent_channels, config.vq_embed_dim)
        self.quantizer = _quantizer(config)

    def forward(self, pixels: Tensor) -> Tensor:
        """Pick the codebook row with the largest dot product, which need not be the nearest."""
        frames = [self.quant_conv(self.encoder(frame)) for frame in pixels.unbind(2)]
        latents = torch.stack(frames, dim=2).movedim(1, -1)
        codebook = self.quantizer.get_parameter("embedding.weight")
        chunks = latents.flatten(0, -2).split(_POSITIONS_AT_ONCE)
        codes = torch.cat([F.linear(chunk, codebook).argmax(-1) for chunk in chunks])
        return codes.view(latents.shape[:-1])


class IBQDecoder(Decoder):
    config_type = IBQConfig
    native_grid = (1, 64, 64)

    def __init__(self, config: IBQConfig) -> None:
        super().__init__(config)
        widths, depth = config.block_out_channels[::-1], config.layers_per_block + 1
        attention = partial(Attention, widths[0], (2, 3), _LAYERS)
        stages = [
            Stage(
                residuals(widths[max(index - 1, 0)], width, depth, _LAYERS),
                attentions=[
                    attention() for _ in range(depth) if config.attn_up_block and not index
                ],
                upsamplers=[_Upsampler(width)] if index < len(widths) - 1 else [],
            )
            for index, width in enumerate(widths)
        ]
        self.quantizer = _quantizer(config)
        self.post_quant_conv = _LAYERS.pointwise(config.vq_embed_dim, config.latent_channels)
        channels, ends = (config.latent_channels, 3), (widths[0], widths[-1])
        self.decoder = Trunk(channels, ends, attention(), _LAYERS, up_blocks=stages)

    def forward(self, codes: Tensor) -> Tensor:
        latents = self.quantizer["embedding"](codes).movedim(-1, 1)
        frames = [self.decoder(self.post_quant_conv(frame)) for frame in latents.unbind(2)]
        return torch.stack(frames, dim=2)


def _quantizer(config: IBQConfig) -> nn.ModuleDict:
    return nn.ModuleDict({"embedding": nn.Embedding(config.num_vq_embeddings, config.vq_embed_dim)})


class _Downsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(pad_for_halving(x))


class _Upsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _LAYERS.convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2))
