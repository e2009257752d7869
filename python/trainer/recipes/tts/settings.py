"""The tts recipe's settings. docs/tts.md explains each one."""

import math
from dataclasses import dataclass
from typing import Literal

from trainer.config.schema import (
    Count,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import OptimizerSettings, Settings
from trainer.errors import SettingError
from trainer.models.omnivoice.config import AudioConfig
from trainer.models.omnivoice.processor import ProcessorSettings
from trainer.models.omnivoice.sampler import SamplerSettings


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    # Only training and evaluation need it.
    data_config: Location | None = None
    normalize: Literal["step", "micro_batch"] = "step"
    attention: Literal["auto", "flex_attention", "sdpa", "eager"] = "auto"
    grad_clip: NonNegative = 1.0
    eval_every: Whole = 1000
    eval_samples: Whole = 0


@dataclass(frozen=True, kw_only=True)
class ModelSettings(AudioConfig):
    llm_name_or_path: Location = "Qwen/Qwen3-0.6B"
    init_from_checkpoint: Location | None = None
    codec: Location | None = None
    lora_rank: Fixed[Whole] = 0
    lora_alpha: Fixed[Positive | None] = None
    lora_targets: Fixed[Text | list[Text] | None] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.lora_rank:
                raise SettingError(name, "applies only with model.lora_rank above 0.")


@dataclass(frozen=True, kw_only=True)
class BatchingSettings:
    mode: Literal["packed", "grouped"] = "packed"
    batch_tokens: Count = 8192
    window: Count = 8192
    open_packs: Count = 8
    min_sample_tokens: Whole = 50
    max_sample_tokens: Count = 2000
    max_batch_size: Count = 64

    def __post_init__(self) -> None:
        if self.min_sample_tokens > self.max_sample_tokens:
            limit = f"max_sample_tokens, which is {self.max_sample_tokens}"
            raise SettingError("min_sample_tokens", f"must not exceed {limit}.")

    def set_in_vain(self) -> list[str]:
        """Upstream's files hold the settings of both modes, so these are no error."""
        grouping = ("min_sample_tokens", "max_sample_tokens", "max_batch_size")
        unused = grouping if self.mode == "packed" else ("open_packs",)
        return [name for name in unused if getattr(self, name) != getattr(BatchingSettings, name)]


@dataclass(frozen=True, kw_only=True)
class WarmupSchedule:
    type: Literal["cosine", "constant"] = "cosine"
    warmup_type: Literal["ratio", "steps"] = "ratio"
    warmup_ratio: Fraction = 0.03
    warmup_steps: Whole = 2000

    def multiplier(self, completed: int, steps: int) -> float:
        by_ratio = math.ceil(steps * self.warmup_ratio)
        warmup = by_ratio if self.warmup_type == "ratio" else self.warmup_steps
        if completed < warmup:
            return completed / warmup
        if self.type == "constant":
            return 1.0
        return (1 + math.cos(math.pi * (completed - warmup) / max(1, steps - warmup))) / 2


@dataclass(frozen=True, kw_only=True)
class ShardLoaderSettings:
    num_workers: Whole | None = None
    cache_dir: Location | None = None


@dataclass(frozen=True, kw_only=True)
class SpeechSettings:
    """How `sample` speaks its prompts."""

    language: Text | None = None
    instruct: Text | None = None
    seconds: Positive | None = None
    reference_audio: Location | None = None
    reference_text: Text | None = None

    def __post_init__(self) -> None:
        if bool(self.reference_audio) != bool(self.reference_text):
            raise SettingError("reference_audio", "and speech.reference_text go together.")


@dataclass(frozen=True, kw_only=True)
class TTSSettings(Settings):
    tts: ObjectiveSettings
    model: ModelSettings
    processor: ProcessorSettings
    batching: BatchingSettings
    optimizer: OptimizerSettings
    lr_scheduler: WarmupSchedule
    dataloader: ShardLoaderSettings
    sampler: SamplerSettings
    speech: SpeechSettings

    def __post_init__(self) -> None:
        # Its kernel is compiled for one shape, and length groups have many.
        if self.tts.attention == "flex_attention" and self.batching.mode != "packed":
            raise SettingError("tts.attention", "set to flex_attention needs batching.mode=packed.")
