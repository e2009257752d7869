"""The science_lm recipe's settings. docs/science-lm.md explains each one."""

from dataclasses import dataclass, field
from typing import Annotated

from trainer.config.schema import (
    Count,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Rule,
    Text,
    Whole,
)
from trainer.config.settings import LoaderSettings, OptimizerSettings, Settings
from trainer.errors import SettingError
from trainer.models.causal_lm.generate import SamplerSettings
from trainer.models.quantized import Quantization
from trainer.recipes.science_lm.documents import plain_name
from trainer.recipes.science_lm.groups import Corpus, LossWeights, Stage, check_stages, usual_stages

_DOMAINS = "physics mathematics chemistry biology medicine earth_science astronomy computer_science"
_RANK_WHEN_QUANTISED = 16


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    train_files: Corpus
    eval_files: Corpus | None = None
    # Documents a source. Null sets a few aside, unless there are eval_files.
    holdout: Fixed[Whole | None] = None
    sequence_length: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] | None = None
    micro_batch_size: Count = 8
    # Only compared with the batch that the other settings give.
    global_batch_size: Count | None = None
    domains: Fixed[list[Text]] = field(default_factory=_DOMAINS.split)
    grad_clip: NonNegative = 1.0
    eval_every: Whole = 1000

    def __post_init__(self) -> None:
        if len(set(map(plain_name, self.domains))) < len(self.domains):
            raise SettingError("domains", "has a name twice.")

    @property
    def is_evaluated(self) -> bool:
        return bool(self.eval_files) or self.holdout != 0


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name_or_path: Location
    from_scratch: Fixed[bool] = False
    quantization: Fixed[Quantization | None] = None
    # Zero trains every weight. Null does too, unless the model is quantised.
    lora_rank: Fixed[Whole | None] = None
    lora_alpha: Fixed[Positive | None] = None
    lora_targets: Fixed[Text | list[Text] | None] = None

    def __post_init__(self) -> None:
        if self.quantization and not self.rank:
            raise SettingError("lora_rank", "must be above 0: quantised weights cannot train.")
        if self.from_scratch and self.rank:
            raise SettingError(
                "from_scratch", "would freeze random weights: it takes no quantization or LoRA."
            )
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name) and not self.rank:
                raise SettingError(name, "applies only with model.lora_rank above 0.")

    @property
    def rank(self) -> int:
        if self.lora_rank is None:
            return _RANK_WHEN_QUANTISED if self.quantization else 0
        return self.lora_rank


@dataclass(frozen=True, kw_only=True)
class WarmupCosine:
    warmup_steps: Whole = 0
    # The last step's share of the peak rate.
    final_ratio: Fraction = 0.1


@dataclass(frozen=True, kw_only=True)
class DocumentLoaderSettings(LoaderSettings):
    caption_field: Text = "text"
    prefetch_steps: Whole = 2
    pin_memory: bool = True


@dataclass(frozen=True, kw_only=True)
class ScienceSettings(Settings):
    science_lm: ObjectiveSettings
    model: ModelSettings
    curriculum_stages: list[Stage] = field(default_factory=usual_stages)
    loss_weights: LossWeights
    optimizer: OptimizerSettings
    lr_scheduler: WarmupCosine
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
