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
    Whole,
)
from trainer.config.settings import (
    AdapterSettings,
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError

_UPSTREAM_MOTION_SHARE = 0.6


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(AdapterSettings):
    model: Location
    """A folder or Hugging Face id."""
    weights: Location | None = None
    """Start from these instead of the model's: a file, or a step that URSA's trainer saved."""
    data: DataSource
    """A file, folder, glob, URL, list or mixture. A folder may be URSA's own training cache."""
    from_scratch: Fixed[bool] = False
    """Start from random weights; `model` gives only the sizes, tokenizer, path and decoder."""
    batch_size_per_gpu: Count = 1
    """Grids per micro-batch."""
    max_prompt_length: Fixed[Count] = 320
    """Captions are cut to so many tokens, and padded on the left."""
    prompt_dropout: Fraction = 0.1
    """The share of prompts emptied, which teaches the branch that guidance needs."""
    time_per_frame: bool = True
    """Draw a noise level for each latent frame, as upstream does for video, not one per sample."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""
    motion_score: Fixed[NonNegative | None] = None
    """9 puts `motion=9.0, ` before each caption that has no score of its own."""
    motion_column: Text | None = None
    """The column of each row's own motion score."""
    motion_probability: Fraction | None = None
    """The share of prompts that get their score. Null is 0.6 with `motion_column`, or else 1."""
    short_caption_probability: Fraction = 0.0
    """The share of captions replaced by their short form. Upstream's is 0.5."""
    short_caption_column: Text | None = None
    """The column of short forms. Without one, a caption's is its first sentence."""
    baked: bool = False
    """The data are guided samples, so the result's `sampling.json` says to sample at guidance 1."""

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
        return _UPSTREAM_MOTION_SHARE if self.motion_column else 1.0

    @property
    def varies_captions(self) -> bool:
        return bool(self.short_caption_probability or self.motion_column or self.motion_share < 1)


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""

    def __post_init__(self) -> None:
        if self.every and not self.has_data:
            raise SettingError("every", "needs evaluation.data or evaluation.holdout.")


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings(Settings):
    denoise: ObjectiveSettings
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings

    def __post_init__(self) -> None:
        if self.evaluation.holdout and isinstance(self.denoise.data, dict):
            raise SettingError(
                "evaluation.holdout", "cannot be used with a mixture. Give evaluation.data."
            )
