"""What the encoders and decoders share. Modules are named as in URSA's checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.config.schema import Count
from trainer.io.media import Clip
from trainer.models.ursa.config import Grid

NORM_EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    temporal_stride: Count = 1
    spatial_stride: Count = 1

    def grid(self, frames: int, height: int, width: int) -> Grid:
        time, space = self.temporal_stride, self.spatial_stride
        return (frames - 1) // time + 1, height // space, width // space

    def size(self, grid: Grid) -> tuple[int, int, int]:
        """Return the frames, height and width that a grid decodes to."""
        time, space = self.temporal_stride, self.spatial_stride
        return (grid[0] - 1) * time + 1, grid[1] * space, grid[2] * space


class Decoder(nn.Module):
    """Maps codes [B, F, H, W] to pixels [B, 3, frames, height, width], nominally in [−1, 1]."""

    config_type: ClassVar[type[DecoderConfig]]
    native_grid: ClassVar[Grid]

    def __init__(self, config: Any) -> None:
        super().__init__()

    @torch.no_grad()
    def clip(self, codes: Tensor) -> Clip:
        """Decode one grid, from any device, to bytes on the host."""
        codes = codes.to(next(self.parameters()).device)
        pixels = self(codes[None])[0].permute(1, 2, 3, 0)
        return (127.5 * pixels + 127.5).clamp(0, 255).byte().cpu().contiguous().numpy()


class Encoder(nn.Module):
    """Maps pixels [B, 3, frames, height, width], in [−1, 1], to codes [B, F, H, W]."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config: DecoderConfig = config

    @torch.no_grad()
    def codes(self, clip: Clip) -> Tensor:
        """Encode one clip, on the encoder's device. A picture is a clip of one frame."""
        size = clip.shape[:3]
        if (fitting := self._config.size(self._config.grid(*size))) != size:
            raise ValueError(f"a clip of {size} does not fit the strides, as {fitting} does")
        pixels = torch.tensor(clip, device=next(self.parameters()).device)
        return self((pixels.permute(3, 0, 1, 2)[None] - 127.5) / 127.5)[0]


@dataclass(frozen=True)
class Layers:
    """The kinds of layer that a network builds its blocks from."""

    norm: Callable[[int], nn.Module]
    convolution: Callable[[int, int], nn.Module]
    pointwise: Callable[[int, int], nn.Module]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, layers: Layers) -> None:
        super().__init__()
        self.norm1, self.conv1 = layers.norm(inputs), layers.convolution(inputs, outputs)
        self.norm2, self.conv2 = layers.norm(outputs), layers.convolution(outputs, outputs)
        self.conv_shortcut = (
            nn.Identity() if inputs == outputs else layers.pointwise(inputs, outputs)
        )

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv1(F.silu(self.norm1(x)))
        return self.conv2(F.silu(self.norm2(y))) + self.conv_shortcut(x)


def residuals(inputs: int, outputs: int, count: int, layers: Layers) -> nn.Sequential:
    widths = [inputs] + [outputs] * (count - 1)
    return nn.Sequential(*(Residual(width, outputs, layers) for width in widths))


class Attention(nn.Module):
    """One unmasked head among the positions along `axes`, of an input with channels second."""

    def __init__(self, width: int, axes: tuple[int, ...], layers: Layers) -> None:
        super().__init__()
        self.axes = axes
        self.group_norm = layers.norm(width)
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        moved, last = (*self.axes, 1), tuple(range(-len(self.axes) - 1, 0))
        arranged = self.group_norm(x).movedim(moved, last)
        tokens = arranged.flatten(last[0], -2).flatten(0, -3).unsqueeze(1)
        mixed = F.scaled_dot_product_attention(
            self.to_q(tokens), self.to_k(tokens), self.to_v(tokens)
        )
        return x + self.to_out(mixed).view(arranged.shape).movedim(last, moved)


class Stage(nn.Module):
    """Residual blocks, each followed by its attention if it has one, then any resampling."""

    def __init__(
        self,
        resnets: nn.Sequential,
        attentions: Sequence[nn.Module] = (),
        downsamplers: Sequence[nn.Module] = (),
        upsamplers: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__()
        self.resnets = resnets
        self.attentions = nn.ModuleList(attentions)
        self.downsamplers = nn.Sequential(*downsamplers)
        self.upsamplers = nn.Sequential(*upsamplers)

    def forward(self, x: Tensor) -> Tensor:
        for index, resnet in enumerate(self.resnets):
            x = resnet(x)
            if index < len(self.attentions):
                x = self.attentions[index](x)
        return self.upsamplers(self.downsamplers(x))


class Trunk(nn.Module):
    """An encoder's down blocks or a decoder's up blocks, and the layers around them.

    `channels` go into and out of the trunk, and `widths` into and out of those blocks.
    """

    def __init__(
        self,
        channels: tuple[int, int],
        widths: tuple[int, int],
        attention: nn.Module,
        layers: Layers,
        down_blocks: Sequence[Stage] = (),
        up_blocks: Sequence[Stage] = (),
    ) -> None:
        super().__init__()
        middle = widths[1] if down_blocks else widths[0]
        self.conv_in = layers.convolution(channels[0], widths[0])
        self.down_blocks = nn.Sequential(*down_blocks)
        self.mid_block = Stage(residuals(middle, middle, 2, layers), [attention])
        self.up_blocks = nn.Sequential(*up_blocks)
        self.conv_norm_out = layers.norm(widths[1])
        self.conv_out = layers.convolution(widths[1], channels[1])

    def forward(self, x: Tensor) -> Tensor:
        x = self.up_blocks(self.mid_block(self.down_blocks(self.conv_in(x))))
        return self.conv_out(F.silu(self.conv_norm_out(x)))


def pad_for_halving(x: Tensor) -> Tensor:
    """Pad with zeros below and on the right, for a 3 × 3 kernel of stride 2."""
    return F.pad(x, (0, 1, 0, 1))
