"""The tts recipe's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from trainer.config.schema import (
    Count,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import (
    OptimizerSettings,
    PeftSettings,
    Schedule,
    ScheduleParameters,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.models.omnivoice.settings import AudioConfig, ProcessorSettings, SamplerSettings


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
class ModelSettings(PeftSettings, AudioConfig):
    llm_name_or_path: Location = "Qwen/Qwen3-0.6B"
    """The backbone and tokenizer of a fresh model."""
    init_from_checkpoint: Location | None = None
    """Start from an OmniVoice checkpoint, whose audio settings then apply."""
    codec: Location | None = None
    """The codec that makes WAV files, and is copied into the result. Null is the one that
    `data tts` encoded the data with, or else the checkpoint's."""

    def __post_init__(self) -> None:
        AudioConfig.__post_init__(self)
        PeftSettings.__post_init__(self)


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

    def set_in_vain(self) -> list[str]:
        """OmniVoice's files hold the settings of both modes, so these are no error."""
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
class SpeechSettings:
    """How `sample` speaks its prompts."""

    language: Text | None = None
    """For `sample`, spelt as `language_id` is in the labels: `en`, not `English`. One that
    no label had is refused."""
    instruct: Text | None = None
    """An instruction, as in the labels."""
    seconds: Positive | None = None
    """The speech's length, which `--frames` also sets. Null estimates it, at the pace of
    `reference_audio` or else 14 letters per second."""
    reference_audio: Location | None = None
    """A voice to continue, as audio or `.npy` codes."""
    reference_text: Text | None = None
    """The transcript of `reference_audio`."""

    def __post_init__(self) -> None:
        if bool(self.reference_audio) != bool(self.reference_text):
            raise SettingError("reference_audio", "and speech.reference_text go together.")


@dataclass(frozen=True, kw_only=True)
class TTSSettings(Settings):
    former_keys: ClassVar[Mapping[str, str]] = {
        "batching.batch_tokens": "batching.batch_tokens_per_gpu",
        "tts.eval_every": "evaluation.every",
        "tts.eval_samples": "evaluation.samples",
        "lr_scheduler.type": "lr_scheduler.target",
        "lr_scheduler.warmup_type": "lr_scheduler.params.warmup_type",
        "lr_scheduler.warmup_ratio": "lr_scheduler.params.warmup_ratio",
        "lr_scheduler.warmup_steps": "lr_scheduler.params.warmup_steps",
    }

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
