"""The denoise recipe's settings. docs/denoise.md explains each one."""

from dataclasses import dataclass

from trainer.config.schema import Count, DataSource, Fixed, Fraction, Location, NonNegative
from trainer.config.settings import LoaderSettings, OptimizerSettings, ScheduleSettings, Settings


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    model: Location
    data: DataSource
    from_scratch: Fixed[bool] = False
    batch_size_per_gpu: Count = 1
    max_prompt_length: Fixed[Count] = 320
    prompt_dropout: Fraction = 0.1
    time_per_frame: bool = True
    grad_clip: NonNegative = 1.0


@dataclass(frozen=True, kw_only=True)
class DenoiseSettings(Settings):
    denoise: ObjectiveSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings
