"""What it takes to decode one grid, counted by a pass on the meta device."""

import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.io.terminal import log
from trainer.models.config_file import read_config
from trainer.models.ursa.checkpoint import usual_steps
from trainer.models.ursa.config import Grid, TransformerConfig
from trainer.models.ursa.decoders import DecoderFolder, outline_decoder
from trainer.models.ursa.decoders.blocks import Decoder, DecoderConfig
from trainer.models.ursa.decoders.cosmos import CosmosConfig, CosmosDecoder
from trainer.models.ursa.decoders.ibq import IBQConfig, IBQDecoder
from trainer.models.ursa.settings import SAMPLING_FILE, SamplingRecord

_SMALL = {"hidden_size": 1024, "intermediate_size": 3072}
_IBQ = {"lm_head_size": 131072, "vocab_size": 282741}
# So that a run can be planned before its teacher is downloaded.
_RELEASES: dict[str, tuple[TransformerConfig, DecoderConfig]] = {
    "URSA-1.7B-FSQ320": (TransformerConfig(), CosmosConfig()),
    "URSA-0.6B-FSQ320": (TransformerConfig(**_SMALL), CosmosConfig()),
    "URSA-1.7B-IBQ1024": (TransformerConfig(**_IBQ), IBQConfig()),
    "URSA-0.6B-IBQ1024": (TransformerConfig(**_SMALL, **_IBQ), IBQConfig()),
}


class DecodingCost(NamedTuple):
    flops: int
    # Bytes at the peak, with the weights but without the kernels' workspaces.
    memory: int


def decoding_cost(decoder: Decoder, grid: Grid) -> DecodingCost:
    """`decoder` is on the meta device."""
    codes = torch.zeros(1, *grid, dtype=torch.long, device="meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter, _PeakMemory() as memory:
        decoder(codes)
    weights = sum(weight.nbytes for weight in decoder.parameters())
    return DecodingCost(counter.get_total_flops(), weights + memory.peak)


class _PeakMemory(TorchFunctionMode):
    """Follows the total size of the live results of PyTorch's functions."""

    def __init__(self) -> None:
        super().__init__()
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result


@cache
def read_sizes(name: str) -> tuple[TransformerConfig, DecoderConfig]:
    try:
        folder = locate_model(name, only=["*/config.json"])
    except UserError:
        if (release := Path(name).name) not in _RELEASES:
            raise
        log.warning(f"{name} was not found; assuming the usual sizes of {release}.")
        return _RELEASES[release]
    config = read_config(TransformerConfig, folder / "transformer/config.json")
    return config, DecoderFolder(folder / "vae").config


@cache
def read_decoding_cost(name: str, grid: Grid) -> DecodingCost | None:
    """Return what decoding one grid takes, or None if the model's config describes no decoder."""
    try:
        return decoding_cost(outline_decoder(read_sizes(name)[1]), grid)
    except ValueError:
        return None


def teacher_predictions(steps: int) -> int:
    """Count a teacher's predictions. The first of several steps makes none."""
    return max(1, steps - 1)


def usual_grid(name: str) -> Grid:
    """Return the grid of the model's `sampling.json`, or else URSA's for its kind of model."""
    decoder = read_sizes(name)[1]
    if record := _recorded(name):
        return decoder.grid(record.num_frames, record.height, record.width)
    return (CosmosDecoder if isinstance(decoder, CosmosConfig) else IBQDecoder).native_grid


def read_default_steps(name: str) -> int:
    if record := _recorded(name):
        return record.num_inference_steps
    return usual_steps(is_video=isinstance(read_sizes(name)[1], CosmosConfig))


def _recorded(name: str) -> SamplingRecord | None:
    with suppress(UserError):
        return SamplingRecord.read(locate_model(name, only=[SAMPLING_FILE]) / SAMPLING_FILE)
    return None
