"""The denoise recipe's settings."""

from dataclasses import dataclass, fields

from trainer.config.schema import (
    DataSource,
    Fixed,
    Fraction,
    Text,
)
from trainer.errors import SettingError
from trainer.models.ursa.settings import Guidance
from trainer.recipes.ursa.settings import BaseModel, TuningRunSettings, TuningSettings

_URSA_MOTION_SHARE = 0.6


@dataclass(frozen=True, kw_only=True)
class GuideSettings:
    """The starting model's guided predictions, as soft labels beside the data's codes."""

    share: Fixed[Fraction] = 0.0
    """Their share of the loss. It needs `baked`: the data should have the same guidance."""
    scale: Fixed[Guidance] = 7.0
    """Their guidance scale."""
    trunc: Fixed[Fraction] = 0.9
    """From this time on, they are not guided."""
    negative_prompt: Fixed[str] = ""
    """The prompt that their guidance steers away from."""

    def __post_init__(self) -> None:
        if not self.share and any(getattr(self, f.name) != f.default for f in fields(self)):
            raise SettingError(
                "share", "is 0, so the other settings of its group would do nothing."
            )


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(TuningSettings):
    data: DataSource
    """Encoded clips: a file, folder, glob, URL, list or weighted mixture. URSA's own training cache
    works too, but only as a local folder."""
    from_scratch: Fixed[bool] = False
    """Start from random weights. `model` then gives only the sizes, the tokenizers and the noise
    process."""
    time_per_frame: bool = True
    """Draw one noise level per latent frame, as URSA's trainer does for video. False draws one per
    clip."""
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
    guide: GuideSettings

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.from_scratch and self.lora_rank:
            raise SettingError("lora_rank", "needs weights to adapt, and from_scratch has none.")
        if self.from_scratch and self.weights:
            raise SettingError("weights", "would not be read with from_scratch.")
        if self.guide.share and (self.from_scratch or not self.baked):
            raise SettingError("guide.share", "needs baked, and weights to start from.")
        if self.short_caption_column and not self.short_caption_probability:
            raise SettingError("short_caption_column", "needs short_caption_probability above 0.")
        has_scores = self.motion_column or self.motion_score is not None
        if self.motion_probability is not None and not has_scores:
            raise SettingError("motion_probability", "needs motion_column or motion_score.")

    @property
    def reference_passes(self) -> int:
        return 1 + (self.guide.scale > 1) if self.guide.share else 0

    @property
    def motion_share(self) -> float:
        if self.motion_probability is not None:
            return self.motion_probability
        return _URSA_MOTION_SHARE if self.motion_column else 1.0

    @property
    def varies_captions(self) -> bool:
        return bool(self.short_caption_probability or self.motion_column or self.motion_share < 1)


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings(TuningRunSettings):
    denoise: ObjectiveSettings

    @property
    def tuning(self) -> ObjectiveSettings:
        return self.denoise

    @property
    def base(self) -> BaseModel:
        return super().base._replace(from_scratch=self.denoise.from_scratch)

    @property
    def is_baked(self) -> bool:
        return self.denoise.baked
