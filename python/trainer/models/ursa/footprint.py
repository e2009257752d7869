"""The memory that passes through URSA take, besides its weights. Only sizes are read."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trainer.errors import UserError
from trainer.models.config_file import read_config
from trainer.models.hub import locate_model
from trainer.models.ursa.checkpoint import SAMPLING_FILE, SamplingRecord, usual_steps
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import DecoderConfig
from trainer.models.ursa.decoders.cosmos import CosmosConfig
from trainer.models.ursa.decoders.ibq import IBQConfig
from trainer.terminal import log

_FP32 = 4
_SMALL = {"hidden_size": 1024, "intermediate_size": 3072}
_IBQ = {"lm_head_size": 131072, "vocab_size": 282741}
# So that a run can be planned before its teacher is downloaded.
_RELEASES: dict[str, tuple[TransformerConfig, DecoderConfig]] = {
    "URSA-1.7B-FSQ320": (TransformerConfig(), CosmosConfig()),
    "URSA-0.6B-FSQ320": (TransformerConfig(**_SMALL), CosmosConfig()),
    "URSA-1.7B-IBQ1024": (TransformerConfig(**_IBQ), IBQConfig()),
    "URSA-0.6B-IBQ1024": (TransformerConfig(**_SMALL, **_IBQ), IBQConfig()),
}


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


def read_default_steps(name: str) -> int:
    with suppress(UserError):
        recorded = locate_model(name, only=[SAMPLING_FILE]) / SAMPLING_FILE
        return read_config(SamplingRecord, recorded).num_inference_steps
    return usual_steps(is_video=isinstance(read_sizes(name)[1], CosmosConfig))


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes by part, at the two kinds of moment when memory peaks.

    `graphs` is how many sequences a sample has awaiting their backward pass.
    """

    config: TransformerConfig
    length: int
    codes: int
    # Bytes a value in the compute type.
    width: int
    checkpointing: bool
    device: str

    def at_loss(
        self, batch: int, graphs: int, heads: int, trains_head: bool = True
    ) -> dict[str, int]:
        """During a fused loss over the logits of `heads` networks."""
        hidden, vocabulary = self.config.hidden_size, self.config.lm_head_size
        tokens = batch * self.codes
        if self.device == "cuda":
            workspace = 2**30
        else:
            workspace = min(2**28, heads * _FP32 * max(hidden * vocabulary, 2**21))
        logits = min(workspace, heads * tokens * vocabulary * (_FP32 + self.width % _FP32))
        weights = vocabulary * hidden * ((heads - 1) * self.width + trains_head * 2 * _FP32)
        states = heads * tokens * hidden * (2 * self.width + _FP32)
        return {"activations": batch * graphs * self._graph(), "losses": logits + weights + states}

    def in_backward(self, batch: int, graphs: int, branches: int) -> dict[str, int]:
        """During one layer's backward pass over `branches` sequences a sample."""
        config = self.config
        gradients = max(2 * config.intermediate_size, config.query_width + config.key_width)
        working = self.checkpointing * self._saved_by_a_layer() + gradients + config.hidden_size
        return {
            "activations": batch * graphs * self._graph(),
            "one layer's backward pass": batch * branches * self.length * working * self.width,
        }

    def in_denoising(self, batch: int, trains_head: bool) -> dict[str, int]:
        moments = [self.at_loss(batch, 1, 1, trains_head), self.in_backward(batch, 1, 1)]
        return max(moments, key=lambda parts: sum(parts.values()))

    def in_sampling(self, sequences: int) -> int:
        """With no graph to keep, a layer's largest moment is in its MLP."""
        config = self.config
        working = 3 * config.intermediate_size + 3 * config.hidden_size
        drawing = sum(self.at_loss(sequences, 0, heads=1, trains_head=False).values())
        return max(sequences * self.length * working * self.width, drawing)

    def attention_outputs(self) -> int:
        """Of one sequence, with their log-sum-exps."""
        config = self.config
        per_token = config.query_width * self.width + config.num_attention_heads * _FP32
        return config.num_hidden_layers * self.length * per_token

    def _graph(self) -> int:
        hidden = self.config.hidden_size
        per_layer = hidden if self.checkpointing else self._saved_by_a_layer()
        return self.length * (self.config.num_hidden_layers * per_layer + 3 * hidden) * self.width

    def _saved_by_a_layer(self) -> int:
        """Values a token."""
        config = self.config
        normed = 2 * config.hidden_size + config.query_width + config.key_width
        # On a CPU the norms are not fused, and keep one more tensor each.
        copies = 2 if self.device == "cuda" else 3
        return (
            copies * normed + config.query_width + config.key_width + 4 * config.intermediate_size
        )
