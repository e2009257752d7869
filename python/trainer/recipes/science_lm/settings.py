"""The science_lm recipe's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

from trainer.config.schema import (
    Count,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Rule,
    Text,
    Whole,
)
from trainer.config.settings import (
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    PeftSettings,
    ScheduleParameters,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.models.causal_lm.settings import Quantization, SamplerSettings
from trainer.recipes.science_lm.groups import (
    Corpus,
    LossWeights,
    Stage,
    check_stages,
    plain_name,
    usual_stages,
)

_DOMAINS = "physics mathematics chemistry biology medicine earth_science astronomy computer_science"
_RANK_WHEN_QUANTISED = 16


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
    """Documents of each source to set aside. Null is 1 in 20, at most 256, unless there is
    `evaluation.data`."""
    every: Whole = 1000
    """Steps between evaluations; 0 is none before the end."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(PeftSettings):
    name_or_path: Location
    """A folder or Hugging Face id."""
    from_scratch: Fixed[bool] = False
    """Take only the config and tokenizer, and start from the model's own random weights."""
    quantization: Fixed[Quantization | None] = None
    """`int8` or `int4`: freeze the blocks' linear layers in that form, and train LoRA."""
    lora_rank: Fixed[Whole | None] = None  # type: ignore[assignment]
    """0 trains every weight. Null is 16 if the model is quantised, else 0."""

    def __post_init__(self) -> None:
        if self.quantization and not self.rank:
            raise SettingError("lora_rank", "must be above 0: quantised weights cannot train.")
        if self.from_scratch and self.rank:
            raise SettingError(
                "from_scratch", "would freeze random weights: it takes no quantization or LoRA."
            )
        super().__post_init__()

    @property
    def rank(self) -> int:
        if self.lora_rank is None:
            return _RANK_WHEN_QUANTISED if self.quantization else 0
        return self.lora_rank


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
    former_keys: ClassVar[Mapping[str, str]] = {
        "science_lm.micro_batch_size": "science_lm.batch_size_per_gpu",
        "science_lm.eval_files": "evaluation.data",
        "science_lm.holdout": "evaluation.holdout",
        "science_lm.eval_every": "evaluation.every",
        "lr_scheduler.warmup_steps": "lr_scheduler.params.warmup_steps",
        "lr_scheduler.final_ratio": "lr_scheduler.params.final_ratio",
    }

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
