"""The preference recipe's settings."""

from dataclasses import dataclass

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
)
from trainer.config.settings import (
    AdapterSettings,
    LoaderSettings,
    OptimizerSettings,
    PeriodicEvaluationSettings,
    PromptLength,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class TuningSettings(AdapterSettings):
    model: Location
    """The folder or Hugging Face id of the model to tune. Untuned, it is also the reference."""
    weights: Location | None = None
    """Weights to use in place of its transformer's: a file, or a folder that URSA's trainer
    saved."""
    data: DataSource
    """Encoded pairs: a file, folder, glob, URL, list or weighted mixture."""
    beta: Positive = 20.0
    """How strongly the tuned model is held to the reference. It multiplies log-likelihoods in nats
    per code."""
    denoising_weight: NonNegative = 0.0
    """The weight of the ordinary denoising loss on the winner, which keeps its likelihood from
    falling."""
    batch_size_per_gpu: Count = 1
    """Pairs per micro-batch."""
    max_prompt_length: Fixed[PromptLength] = 320
    """Captions are cut to this many tokens, and padded on the left. The model's `sampling.json`
    replaces this default."""
    motion_score: Fixed[NonNegative | None] = None
    """How much movement to ask for: 9 puts `motion=9.0, ` before each caption that has no such
    prefix. The model's `sampling.json` replaces this default."""
    prompt_dropout: Fraction = 0.1
    """The share of pairs whose prompt is emptied, to tune the unconditional prediction for
    guidance."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(Settings):
    preference: TuningSettings
    evaluation: PeriodicEvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings

    def __post_init__(self) -> None:
        is_mixture = isinstance(self.preference.data, dict)
        if self.evaluation.holdout and (self.evaluation.data or is_mixture):
            raise SettingError(
                "evaluation.holdout", "cannot be used with evaluation.data or a mixture."
            )
