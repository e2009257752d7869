"""The dpo recipe's settings. docs/dpo.md explains each one."""

from dataclasses import dataclass, field
from typing import Annotated

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Location,
    Mark,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import LoaderSettings, OptimizerSettings, ScheduleSettings, Settings
from trainer.errors import SettingError

_ATTENTION = "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out"


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings:
    model: Location
    data: DataSource
    shuffle: Fixed[bool] = True
    beta: Positive = 2000.0
    # Fixed, since it decides which columns are read.
    guidance_scale: Fixed[NonNegative] = 1.0
    # Zero trains every weight, against a frozen copy.
    lora_rank: Fixed[Whole] = 32
    # Null means twice the rank.
    lora_alpha: Fixed[Positive | None] = None
    lora_targets: Fixed[Text | list[Text]] = field(default_factory=_ATTENTION.split)
    # In pairs.
    batch_size_per_gpu: Count = 1
    updates_per_step: Count = 1
    grad_clip: NonNegative = 1.0
    validation_data: Annotated[Text | list[Text], Mark.PATH] | None = None
    holdout: Fixed[Whole] = 0
    validate_every: Whole = 0
    validate_at_start: bool = False
    validate_at_end: bool = True
    sample_steps: Count = 28

    def __post_init__(self) -> None:
        if self.holdout and (self.validation_data or isinstance(self.data, dict)):
            raise SettingError("holdout", "cannot be used with dpo.validation_data or a mixture.")
        for name in ("validate_every", "validate_at_start"):
            if getattr(self, name) and not self.can_validate:
                raise SettingError(name, "needs dpo.validation_data or dpo.holdout.")

    @property
    def can_validate(self) -> bool:
        return bool(self.validation_data or self.holdout)

    @property
    def has_idle_lora_settings(self) -> bool:
        is_set = self.lora_alpha is not None or self.lora_targets != _ATTENTION.split()
        return is_set and not self.lora_rank

    @property
    def branches(self) -> int:
        return 2 if self.guidance_scale > 1 else 1


@dataclass(frozen=True, kw_only=True)
class PairLoaderSettings(LoaderSettings):
    # Rows are told apart by their winner's path: upstream's prompts are not plain text.
    caption_field: Text = "img_win"
    # Each thread keeps two batches of these large rows.
    num_workers: Whole | None = 1
    # A pair is about 6 MB as tensors, and ten times that as lists of numbers.
    max_row_bytes: Count | None = 256 << 20


@dataclass(frozen=True, kw_only=True)
class DPOSettings(Settings):
    dpo: PreferenceSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: PairLoaderSettings

    def __post_init__(self) -> None:
        if self.training.loss_backend != "auto":
            raise SettingError("training.loss_backend", "does not apply: DPO has no fused loss.")
