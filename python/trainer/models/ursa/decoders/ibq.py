"""The IBQ image decoder, a VQGAN. It decodes each frame on its own, in fp32."""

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

_LAYERS = Layers(
    norm=partial(nn.GroupNorm, 32, eps=NORM_EPSILON),
    convolution=partial(nn.Conv2d, kernel_size=3, padding=1),
    pointwise=partial(nn.Conv2d, kernel_size=1),
)


@dataclass(frozen=True, kw_only=True)
class IBQConfig(DecoderConfig):
    spatial_stride: Count = 16
    block_out_channels: list[Count] = field(default_factory=lambda: [256, 256, 512, 512, 1024])
    layers_per_block: Whole = 4
    latent_channels: Count = 256
    vq_embed_dim: Count = 256
    num_vq_embeddings: Count = 131072
    attn_up_block: bool = True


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
        codebook = nn.Embedding(config.num_vq_embeddings, config.vq_embed_dim)
        self.quantizer = nn.ModuleDict({"embedding": codebook})
        self.post_quant_conv = _LAYERS.pointwise(config.vq_embed_dim, config.latent_channels)
        channels = (config.latent_channels, 3)
        self.decoder = Trunk(channels, (widths[0], widths[-1]), attention(), stages, _LAYERS)

    def forward(self, codes: Tensor) -> Tensor:
        latents = self.quantizer["embedding"](codes).movedim(-1, 1)
        frames = [self.decoder(self.post_quant_conv(frame)) for frame in latents.unbind(2)]
        return torch.stack(frames, dim=2)


class _Upsampler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = _LAYERS.convolution(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2))
