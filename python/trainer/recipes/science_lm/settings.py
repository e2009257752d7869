"""The science_lm recipe's settings."""

from dataclasses import dataclass, field
from typing import Annotated

from trainer.config.schema import (
    Count,
    Fixed,
    Fraction,
    NonNegative,
    Rule,
    Text,
    Whole,
)
from trainer.config.settings import (
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleParameters,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.models.causal_lm.settings import ModelSettings, SamplerSettings
from trainer.recipes.science_lm.groups import (
    Corpus,
    LossWeights,
    Stage,
    check_stages,
    plain_name,
    usual_stages,
)

_DOMAINS = "physics mathematics chemistry biology medicine earth_science astronomy computer_science"


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    train_files: Corpus
    """Files or URLs, or several sources of them by name."""
    sequence_length: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] | None = None
    """Tokens per sequence. Null is 2,048, or the model's limit if that is less."""
    batch_size_per_gpu: Count = 8
    """Sequences per micro-batch."""
    global_batch_size: Count | None = None
    """Only compared with a step's sequences and tokens; a warning says if it is neither."""
    domains: Fixed[list[Text]] = field(default_factory=_DOMAINS.split)
    """The domain head's classes."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""

    def __post_init__(self) -> None:
        if len(set(map(plain_name, self.domains))) < len(self.domains):
            raise SettingError("domains", "has a name twice.")


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    data: Corpus | None = None  # type: ignore[assignment]
    """Files to evaluate on, or several sources of them by name."""
    holdout: Fixed[Whole | None] = None  # type: ignore[assignment]
    """Documents of each source to set aside. Null is 1 in 20, at most 256, or none if there is
    `evaluation.data`."""
    every: Whole = 1000
    """Steps between evaluations; 0 is none before the end."""


@dataclass(frozen=True, kw_only=True)
class _ScheduleParameters(ScheduleParameters):
    final_ratio: Fraction = 0.1


@dataclass(frozen=True, kw_only=True)
class _ScheduleSettings(ScheduleSettings):
    params: _ScheduleParameters


@dataclass(frozen=True, kw_only=True)
class DocumentLoaderSettings(LoaderSettings):
    caption_field: Text = "text"
    prefetch_steps: Whole = 2
    """Steps whose batches are prepared in advance."""
    pin_memory: bool = True
    """On CUDA, prepare batches in pinned memory."""


@dataclass(frozen=True, kw_only=True)
class ScienceSettings(Settings):
    science_lm: ObjectiveSettings
    model: ModelSettings
    curriculum_stages: list[Stage] = field(default_factory=usual_stages)
    """Each has a `name`, a `start` and `end` as shares of the run, and perhaps a `mixture`."""
    loss_weights: LossWeights
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: _ScheduleSettings
    dataloader: DocumentLoaderSettings
    sampler: SamplerSettings

    def __post_init__(self) -> None:
        check_stages(self.curriculum_stages)
        if self.training.device == "mps":
            if self.model.quantization:
                raise SettingError("model.quantization", "is not supported on the mps device.")
            if self.training.mixed_precision not in ("no", "fp32"):
                raise SettingError("training.mixed_precision", "must be no on the mps device.")
            if self.training.loss_backend == "triton":
                raise SettingError("training.loss_backend", "must be torch on the mps device.")
