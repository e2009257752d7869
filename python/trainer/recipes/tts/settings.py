"""The tts recipe's settings."""

from dataclasses import dataclass
from typing import Literal

from trainer.config.schema import Count, Fraction, Location, NonNegative, Whole
from trainer.config.settings import (
    OptimizerSettings,
    Schedule,
    ScheduleParameters,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.models.omnivoice.settings import (
    ModelSettings,
    ProcessorSettings,
    SamplerSettings,
    SpeechSettings,
)


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    data_config: Location | None = None
    """OmniVoice's data config, as a file or URL. Training and evaluation need it."""
    normalize: Literal["step", "micro_batch"] = "step"
    """Divide each codebook's loss by its masked cells in the whole `step`. `micro_batch` is
    OmniVoice's rule, whose gradient depends on how samples are split."""
    attention: Literal["auto", "flex_attention", "sdpa", "eager"] = "auto"
    """`flex_attention` (for packs), `sdpa` or `eager`. `auto` tries flex attention for packs on a
    GPU, if need be in 32 × 32 blocks, and otherwise takes `sdpa`."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    every: Whole = 1000
    """Steps between evaluations; 0 is none before the end."""
    samples: Whole = 0
    """Dev texts to run the sampler on, for `sampler_accuracy` in `eval.json`."""


@dataclass(frozen=True, kw_only=True)
class BatchingSettings:
    mode: Literal["packed", "grouped"] = "packed"
    """`packed` joins samples into one sequence; `grouped` batches samples of similar length."""
    batch_tokens_per_gpu: Count = 8192
    """Positions per micro-batch. A longer sample is dropped from packs."""
    window: Count = 8192
    """Samples whose batches are planned together."""
    open_packs: Count = 8
    """How many packs are filled at once. More leave less padding; OmniVoice fills 1."""
    min_sample_tokens: Whole = 50
    """For `grouped`: shorter samples are dropped."""
    max_sample_tokens: Count = 2000
    """For `grouped`: longer samples are dropped."""
    max_batch_size: Count = 64
    """For `grouped`: the most samples per micro-batch."""

    def __post_init__(self) -> None:
        if self.min_sample_tokens > self.max_sample_tokens:
            limit = f"max_sample_tokens, which is {self.max_sample_tokens}"
            raise SettingError("min_sample_tokens", f"must not exceed {limit}.")

    def unused_settings(self) -> list[str]:
        """List the other mode's changed settings. OmniVoice's files hold both, so no error."""
        grouping = ("min_sample_tokens", "max_sample_tokens", "max_batch_size")
        unused = grouping if self.mode == "packed" else ("open_packs",)
        return [name for name in unused if getattr(self, name) != getattr(BatchingSettings, name)]


@dataclass(frozen=True, kw_only=True)
class _ScheduleParameters(ScheduleParameters):
    warmup_steps: Whole = 2000
    warmup_ratio: Fraction = 0.03
    warmup_type: Literal["steps", "ratio"] | None = "ratio"


@dataclass(frozen=True, kw_only=True)
class _ScheduleSettings(ScheduleSettings):
    target: Schedule = "cosine"
    params: _ScheduleParameters


@dataclass(frozen=True, kw_only=True)
class ShardLoaderSettings:
    num_workers: Whole | None = None
    """Threads that index shards. Null is tokenstream's default."""
    cache_dir: Location | None = None
    """Where indexes and copies of remote files go."""


@dataclass(frozen=True, kw_only=True)
class TTSSettings(Settings):
    tts: ObjectiveSettings
    model: ModelSettings
    processor: ProcessorSettings
    batching: BatchingSettings
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: _ScheduleSettings
    dataloader: ShardLoaderSettings
    sampler: SamplerSettings
    speech: SpeechSettings

    def __post_init__(self) -> None:
        # Its kernel is compiled for one shape, and length groups have many.
        if self.tts.attention == "flex_attention" and self.batching.mode != "packed":
            raise SettingError("tts.attention", "set to flex_attention needs batching.mode=packed.")
