"""The denoise recipe's settings. docs/denoise.md explains each one."""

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
    data: DataSource
    from_scratch: Fixed[bool] = False
    batch_size_per_gpu: Count = 1
    max_prompt_length: Fixed[Count] = 320
    prompt_dropout: Fraction = 0.1
    time_per_frame: bool = True
    grad_clip: NonNegative = 1.0
    motion_score: Fixed[NonNegative | None] = None
    baked: bool = False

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
