"""From a grid of codes to pixels, and back. Training needs only the strides."""

import math
from pathlib import Path
from typing import TypeVar

import torch

from trainer.errors import UserError
from trainer.io.files import digest, read_json
from trainer.io.limits import MAX_CLIP_PIXELS, MAX_CODES
from trainer.io.terminal import log
from trainer.io.weights import StoredWeights, materialize
from trainer.models.config_file import read_config
from trainer.models.pretrained import content_digest
from trainer.models.ursa.decoders.blocks import Decoder, DecoderConfig, Encoder
from trainer.models.ursa.decoders.cosmos import CosmosDecoder, CosmosEncoder
from trainer.models.ursa.decoders.ibq import IBQDecoder, IBQEncoder
from trainer.models.ursa.decoders.palette import PaletteDecoder, PaletteEncoder

_KINDS: dict[str, tuple[type[Encoder], type[Decoder]]] = {
    "AutoencoderVQCosmos3D": (CosmosEncoder, CosmosDecoder),
    "AutoencoderVQ": (IBQEncoder, IBQDecoder),
    "Palette": (PaletteEncoder, PaletteDecoder),
}
_ENCODER_ONLY = ("encoder.", "quant_conv.")
_DECODER_ONLY = ("decoder.", "post_quant_conv.")

Half = TypeVar("Half", Encoder, Decoder)


class DecoderFolder:
    """A checkpoint's `vae/`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "config.json"
        name = str(read_json(path).get("_class_name"))
        if name not in _KINDS:
            raise UserError(f"{path}: _class_name is {name}, not one of {', '.join(_KINDS)}.")
        self._encoder_kind, self.kind = _KINDS[name]
        self.config: DecoderConfig = read_config(self.kind.config_type, path)

    @property
    def native_size(self) -> tuple[int, int, int]:
        """Frames, height and width that URSA's models of this kind were trained at."""
        return self.config.size(self.kind.native_grid)

    def check_size(self, frames: int, height: int, width: int) -> None:
        grid = self.config.grid(frames, height, width)
        if 0 in grid:
            raise UserError(
                f"The height and width must be at least {self.config.spatial_stride}, the "
                f"spatial_stride of {self._folder}; they are {height} and {width}."
            )
        if math.prod(grid) > MAX_CODES or frames * height * width > MAX_CLIP_PIXELS:
            raise UserError(
                f"{frames}×{height}×{width} is too large: {math.prod(grid):,} codes and "
                f"{frames * height * width:,} pixels. A clip may have at most {MAX_CODES:,} codes "
                f"and {MAX_CLIP_PIXELS:,} pixels."
            )
        if (actual := self.config.size(grid)) != (frames, height, width):
            log.warning(
                f"{frames}×{height}×{width} does not fit the decoder's strides, "
                f"and is rounded down to {'×'.join(map(str, actual))}."
            )

    def check_weights(self) -> None:
        self._unloaded(self.kind, _ENCODER_ONLY)

    def fingerprint(self) -> str:
        return StoredWeights(self._folder).fingerprint()

    def content_digest(self) -> str:
        """Return a digest of every weight and of the config, but not of its notes."""
        config = read_json(self._folder / "config.json")
        settings = {key: value for key, value in config.items() if not key.startswith("_")}
        return digest([settings, content_digest(StoredWeights(self._folder))])

    def load(self, device: torch.device) -> Decoder:
        decoder, weights = self._unloaded(self.kind, _ENCODER_ONLY)
        return materialize(decoder, weights.read, device, torch.float32)

    def load_encoder(self, device: torch.device) -> Encoder:
        encoder, weights = self._unloaded(self._encoder_kind, _DECODER_ONLY)
        return materialize(encoder, weights.read, device, torch.float32)

    def _unloaded(self, kind: type[Half], ignoring: tuple[str, ...]) -> tuple[Half, StoredWeights]:
        try:
            with torch.device("meta"):
                network = kind(self.config)
        except ValueError as error:
            raise UserError(f"{self._folder / 'config.json'}: {error}") from None
        weights = StoredWeights(self._folder)
        weights.check(network, ignoring=ignoring)
        return network, weights


def outline_decoder(config: DecoderConfig) -> Decoder:
    """Build the decoder that `config` describes, on the meta device."""
    kind = next(kind for _, kind in _KINDS.values() if kind.config_type is type(config))
    with torch.device("meta"):
        return kind(config)
