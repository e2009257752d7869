"""The denoise recipe's settings."""

from dataclasses import dataclass

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Text,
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

_URSA_MOTION_SHARE = 0.6


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(AdapterSettings):
    model: Location
    """The folder or Hugging Face id of the model to start from."""
    weights: Location | None = None
    """Weights to use in place of its transformer's: a file, or a folder that URSA's trainer
    saved."""
    data: DataSource
    """Encoded clips: a file, folder, glob, URL, list or weighted mixture. URSA's own training cache
    works too, but only as a local folder."""
    from_scratch: Fixed[bool] = False
    """Start from random weights. `model` then gives only the sizes, the tokenizers and the noise
    process."""
    batch_size_per_gpu: Count = 1
    """Clips or pictures per micro-batch."""
    max_prompt_length: Fixed[PromptLength] = 320
    """Captions are cut to this many tokens, and padded on the left. The model's `sampling.json`
    replaces this default."""
    prompt_dropout: Fraction = 0.1
    """The share of prompts that are emptied, to train the unconditional prediction for guidance."""
    time_per_frame: bool = True
    """Draw one noise level per latent frame, as URSA's trainer does for video. False draws one per
    clip."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""
    motion_score: Fixed[NonNegative | None] = None
    """The motion score of rows that have none: 9 puts `motion=9.0, ` before the caption. The
    model's `sampling.json` replaces this default."""
    motion_column: Text | None = None
    """The column with each row's own motion score."""
    motion_probability: Fraction | None = None
    """The share of prompts that get their score. Null is 0.6 with `motion_column`, or else 1."""
    short_caption_probability: Fraction = 0.0
    """The share of captions that are replaced by their short form. URSA's trainer uses 0.5."""
    short_caption_column: Text | None = None
    """The column of short forms. Without one, the short form is the caption's first sentence."""
    baked: bool = False
    """Set this if the data are samples drawn with guidance. The result then has the guidance in its
    weights, and its `sampling.json` says to sample at guidance 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.lora_rank:
            raise SettingError("lora_rank", "needs weights to adapt, and from_scratch has none.")
        if self.from_scratch and self.weights:
            raise SettingError("weights", "would not be read with from_scratch.")
        if self.short_caption_column and not self.short_caption_probability:
            raise SettingError("short_caption_column", "needs short_caption_probability above 0.")
        has_scores = self.motion_column or self.motion_score is not None
        if self.motion_probability is not None and not has_scores:
            raise SettingError("motion_probability", "needs motion_column or motion_score.")

    @property
    def motion_share(self) -> float:
        if self.motion_probability is not None:
            return self.motion_probability
        return _URSA_MOTION_SHARE if self.motion_column else 1.0

    @property
    def varies_captions(self) -> bool:
        return bool(self.short_caption_probability or self.motion_column or self.motion_share < 1)


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings(Settings):
    denoise: ObjectiveSettings
    evaluation: PeriodicEvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings

    def __post_init__(self) -> None:
        if self.evaluation.holdout and isinstance(self.denoise.data, dict):
            raise SettingError(
                "evaluation.holdout", "cannot be used with a mixture. Give evaluation.data."
            )
