"""A checkpoint's sizes, read without its weights, and the memory and work that follow."""

import math
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fusedloss import logits_bytes
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.compute.recomputation import Moment, Recomputable, Recomputation
from trainer.config.settings import TrainingSettings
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
_FP32 = 4


class DecodingCost(NamedTuple):
    flops: int
    # Bytes at the peak, with the weights but without the kernels' workspaces.
    memory: int


def decoding_cost(decoder: Decoder, grid: Grid) -> DecodingCost:
    """Count what decoding one grid takes, by a pass of a decoder on the meta device."""
    codes = torch.zeros(1, *grid, dtype=torch.long, device="meta")
    with torch.no_grad(), FlopCounterMode(display=False) as counter, _PeakMemory() as memory:
        decoder(codes)
    weights = sum(weight.nbytes for weight in decoder.parameters())
    return DecodingCost(counter.get_total_flops(), weights + memory.peak)


class _PeakMemory(TorchFunctionMode):
    """Tracks the peak total size of the live results of PyTorch's functions."""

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


@dataclass(frozen=True, kw_only=True)
class Loss:
    """One backward pass of an update."""

    batch: int
    # Sequences that it goes through, and others whose graphs wait meanwhile.
    sequences: int
    waiting: int = 0
    # Networks whose logits it compares.
    heads: int = 1
    # The learner's parameters, and whether they are the whole network rather than an adapter.
    trained: int
    trains_all: bool
    # Whether an earlier pass has left them a gradient.
    accumulates: bool


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Estimates activation memory by part, at the moments when it may peak."""

    config: TransformerConfig
    length: int
    codes: int
    # Bytes a value in the compute type.
    width: int
    device: str

    @classmethod
    def of(
        cls,
        config: TransformerConfig,
        grid: Grid,
        prompt: int,
        training: TrainingSettings,
        device: str,
    ) -> Self:
        codes, width = math.prod(grid), COMPUTE_DTYPES[training.mixed_precision].itemsize
        return cls(
            config=config, length=prompt + 1 + codes, codes=codes, width=width, device=device
        )

    def around_a_loss(self, loss: Loss, recomputation: Recomputation) -> Iterator[Moment]:
        """Yield the memory at the loss, and at the start and end of its backward pass."""
        config, graph = self.config, self._graph(recomputation)
        head, embedding = (
            loss.trains_all * rows * config.hidden_size
            for rows in (config.lm_head_size, config.vocab_size)
        )
        before = loss.trained * loss.accumulates
        alive = {"activations": (loss.waiting + loss.sequences) * graph}
        workspace = self._loss_workspace(loss.batch, loss.heads, loss.trains_all)
        yield Moment(alive | {"losses": workspace}, before, reducing=0)

        recomputed = recomputation.recomputed(config.num_hidden_layers)
        last_layer = self._at_work(loss.sequences, recomputed == config.num_hidden_layers)
        yield Moment(alive | last_layer, max(before, head), reducing=head)
        waiting = {"activations": loss.waiting * graph}
        first_layer = self._at_work(loss.sequences, is_recomputed=True)
        yield Moment(waiting | first_layer, max(before, loss.trained - embedding), reducing=0)
        yield Moment(waiting | {"the embedding's gradient": embedding * self.width}, loss.trained)

    def in_denoising(self, loss: Loss, samples: int) -> Recomputable:
        return Recomputable(
            flops=samples * self.config.backbone_flops(self.length),
            attention_flops=samples * self.config.attention_flops(self.length),
            moments=partial(self.around_a_loss, loss),
        )

    def sampling_flops(self, predictions: int, branches: int) -> int:
        """Count the work of one sample. A guided prediction has two branches."""
        backbone, head = self.config.backbone_flops(self.length), self.config.head_flops(self.codes)
        return predictions * (branches * backbone + head)

    def in_sampling(self, sequences: int) -> int:
        """Return sampling's peak bytes. With no graph to keep, a layer peaks in its MLP."""
        config = self.config
        working = 3 * config.intermediate_size + 3 * config.hidden_size
        drawing = self._loss_workspace(sequences, heads=1, trains_head=False)
        return max(sequences * self.length * working * self.width, drawing)

    def _loss_workspace(self, batch: int, heads: int, trains_head: bool) -> int:
        hidden, vocabulary = self.config.hidden_size, self.config.lm_head_size
        tokens = batch * self.codes
        dtype = torch.float32 if self.width == _FP32 else torch.bfloat16
        logits = logits_bytes(
            tokens, vocabulary, hidden, heads=heads, dtype=dtype, device=self.device
        )
        weights = vocabulary * hidden * ((heads - 1) * self.width + trains_head * _FP32)
        states = tokens * hidden * (heads * self.width + _FP32)
        return logits + weights + states

    def _at_work(self, sequences: int, is_recomputed: bool) -> dict[str, int]:
        config = self.config
        gradients = max(2 * config.intermediate_size, config.query_width + config.key_width)
        values = is_recomputed * self._saved_by_a_layer() + gradients
        return {"one layer's backward pass": sequences * self.length * values * self.width}

    def _graph(self, recomputation: Recomputation) -> int:
        """Return the bytes of one sequence's graph, with attention's output and log-sum-exp."""
        config, layers = self.config, self.config.num_hidden_layers
        attention = config.query_width * self.width + config.num_attention_heads * _FP32
        kept = config.hidden_size * self.width + recomputation.keeps_attention * attention
        recomputed, whole = recomputation.recomputed(layers), self._saved_by_a_layer() * self.width
        ends = 2 * config.hidden_size * self.width
        return self.length * (recomputed * kept + (layers - recomputed) * whole + ends)

    def _saved_by_a_layer(self) -> int:
        """Count the values per token that a layer saves for its backward pass."""
        config = self.config
        normed = 2 * config.hidden_size + config.query_width + config.key_width
        # On a CPU the norms are not fused, and keep one more tensor each.
        copies = 2 if self.device == "cuda" else 3
        return (
            copies * normed + config.query_width + config.key_width + 4 * config.intermediate_size
        )
