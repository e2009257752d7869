"""The dpo recipe's settings."""

from dataclasses import dataclass, field

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Location,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import (
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    PeftSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError

_ATTENTION = "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out"


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(PeftSettings):
    model: Location
    """A pipeline's folder or Hugging Face id."""
    data: DataSource
    """A file, folder, glob, URL, list or mixture."""
    shuffle: Fixed[bool] = True
    """False takes the pairs in the files' order."""
    beta: Positive = 2000.0
    """How strongly the policy is held to the reference."""
    guidance_scale: Fixed[NonNegative] = 1.0
    """Above 1, every prediction is guided, and the pairs need negative embeddings."""
    lora_rank: Fixed[Whole] = 32
    """Above 0, train a LoRA of this rank; 0 trains every weight, against a frozen copy."""
    lora_targets: Fixed[Text | list[Text]] = field(default_factory=_ATTENTION.split)
    """Endings of module names, a regular expression, or `all-linear`."""
    batch_size_per_gpu: Count = 1
    """Pairs per micro-batch."""
    updates_per_step: Count = 1
    """Optimiser updates per step, each on new pairs. Schedules and intervals count steps."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""
    sample_steps: Count = 28
    """The sampler's steps, for sample pictures."""

    def __post_init__(self) -> None:
        """Skip the check on LoRA: verl-omni names an alpha and targets even at rank 0."""

    @property
    def has_idle_lora_settings(self) -> bool:
        is_set = self.lora_alpha is not None or self.lora_targets != _ATTENTION.split()
        return is_set and not self.lora_rank

    @property
    def branches(self) -> int:
        return 2 if self.guidance_scale > 1 else 1


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""
    at_start: bool = False
    """Evaluate before the first step."""
    at_end: bool = True
    """False leaves the last evaluation to `eval`."""

    def __post_init__(self) -> None:
        for name in ("every", "at_start"):
            if getattr(self, name) and not self.has_data:
                raise SettingError(name, "needs evaluation.data or evaluation.holdout.")


@dataclass(frozen=True, kw_only=True)
class PairLoaderSettings(LoaderSettings):
    caption_field: Text = "img_win"
    """Rows where this is empty are left out. For pairs without paths, name another text column."""
    num_workers: Whole | None = 1
    """Reader threads. Each keeps two batches of these large rows."""
    max_row_bytes: Count | None = 256 << 20
    """A pair is about 6 MB as tensors, and ten times that as lists of numbers."""


@dataclass(frozen=True, kw_only=True)
class DPOSettings(Settings):
    dpo: PreferenceSettings
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: PairLoaderSettings

    def __post_init__(self) -> None:
        self.evaluation.check_source(self.dpo.data)
        if self.training.loss_backend != "auto":
            raise SettingError("training.loss_backend", "does not apply: DPO has no fused loss.")
