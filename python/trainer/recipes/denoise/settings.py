"""The denoise recipe's settings."""

from dataclasses import dataclass

from trainer.config.schema import Count, DataSource, Fixed, Fraction, Location, NonNegative
from trainer.config.settings import (
    AdapterSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(AdapterSettings):
    model: Location
    """A folder or Hugging Face id."""
    data: DataSource
    """A file, folder, glob, URL, list or mixture."""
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
    """9 puts `motion=9.0, ` before each caption."""
    baked: bool = False
    """The data are guided samples, so the result's `sampling.json` says to sample at guidance 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.lora_rank:
            raise SettingError("lora_rank", "needs weights to adapt, and from_scratch has none.")


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings(Settings):
    denoise: ObjectiveSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings
