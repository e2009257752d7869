"""From a grid of codes to pixels. Training needs only a decoder's strides."""

from pathlib import Path

import torch

from trainer.errors import UserError
from trainer.io.files import read_json
from trainer.io.weights import StoredWeights, materialize
from trainer.models.config_file import read_config
from trainer.models.ursa.decoders.blocks import Decoder, DecoderConfig
from trainer.models.ursa.decoders.cosmos import CosmosDecoder
from trainer.models.ursa.decoders.ibq import IBQDecoder
from trainer.models.ursa.decoders.palette import PaletteDecoder
from trainer.terminal import log

_DECODERS: dict[str, type[Decoder]] = {
    "AutoencoderVQCosmos3D": CosmosDecoder,
    "AutoencoderVQ": IBQDecoder,
    "Palette": PaletteDecoder,
}


class DecoderFolder:
    """A checkpoint's `vae/`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "config.json"
        name = str(read_json(path).get("_class_name"))
        if name not in _DECODERS:
            raise UserError(f"{path}: _class_name is {name}, not one of {', '.join(_DECODERS)}.")
        self.kind = _DECODERS[name]
        self.config: DecoderConfig = read_config(self.kind.config_type, path)

    @property
    def native_size(self) -> tuple[int, int, int]:
        """Frames, height and width that upstream's models of this kind were trained at."""
        return self.config.size(self.kind.native_grid)

    def check_size(self, frames: int, height: int, width: int) -> None:
        grid = self.config.grid(frames, height, width)
        if 0 in grid:
            raise UserError(
                f"The height and width must be at least {self.config.spatial_stride}, the "
                f"spatial_stride of {self._folder}; they are {height} and {width}."
            )
        if (actual := self.config.size(grid)) != (frames, height, width):
            log.warning(
                f"{frames}×{height}×{width} does not fit the decoder's strides, "
                f"and is rounded down to {'×'.join(map(str, actual))}."
            )

    def check_weights(self) -> None:
        self._unloaded()

    def load(self, device: torch.device) -> Decoder:
        decoder, weights = self._unloaded()
        return materialize(decoder, weights.read, device, torch.float32)

    def _unloaded(self) -> tuple[Decoder, StoredWeights]:
        try:
            with torch.device("meta"):
                decoder = self.kind(self.config)
        except ValueError as error:
            raise UserError(f"{self._folder / 'config.json'}: {error}") from None
        weights = StoredWeights(self._folder)
        weights.check(decoder, ignoring=("encoder.", "quant_conv."))
        return decoder, weights
