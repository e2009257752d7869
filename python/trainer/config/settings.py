"""The settings that every recipe shares. docs/settings.md explains each one."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Literal

from trainer.config.schema import (
    Count,
    Decay,
    Fixed,
    Location,
    NonNegative,
    Positive,
    Rule,
    Text,
    Whole,
)
from trainer.errors import SettingError

Precision = Literal["no", "fp32", "bf16", "fp16"]
Sharding = Literal["replicated", "zero2", "zero3", "hybrid"]
Device = Literal["auto", "cpu", "cuda", "mps"]
Backend = Literal["auto", "triton", "torch"]
Attention = Literal["cudnn", "flash4", "flash3", "flash", "efficient", "math"]
Optimizer = Literal["torch.optim.AdamW", "torch.optim.Adam", "torch.optim.SGD", "torch.optim.Muon"]
Seed = Annotated[int, Rule(lambda value: 0 <= value < 2**63, "from 0 to 2^63 - 1")]


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings:
    name: Text = "run"
    output_dir: Text = "experiments/${experiment.name}"
    log_every: Count = 10
    save_every: Whole = 1000
    # Zero keeps all.
    keep_last: Whole = 3
    export_checkpoints: bool = False
    save_optimizer_state: bool = True
    save_scheduler_state: bool = True
    # These two are absolute, or within the run's folder.
    checkpoint_dir: Text = "checkpoints"
    tensorboard_dir: Text = "tensorboard"
    resume: bool = True
    resume_iter: Whole = 0
    sample_every: Whole | None = None
    time_limit_minutes: Positive | None = None
    tensorboard: bool = True
    wandb_project: Text | None = None

    def __post_init__(self) -> None:
        if self.resume_iter and not self.resume:
            raise SettingError("resume_iter", "does not apply with experiment.resume=false.")

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    max_train_steps: Count
    seed: Fixed[Seed] = 0
    gradient_accumulation_steps: Count = 1
    mixed_precision: Precision = "no"
    allow_tf32: bool = False
    device: Device = "auto"
    loss_backend: Backend = "auto"
    # In order of preference. Null leaves it to the model.
    attention: list[Attention] | None = None
    activation_checkpointing: bool | Literal["auto"] = True
    # Null means the usable share of the GPU.
    memory_budget_gib: Positive | None = None
    compile: bool = False
    fused_optimizer: bool = True
    ema_decay: Fixed[Decay] = 0.0
    max_skipped_updates: Count = 10


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    # Null leaves the choice to a DeepSpeed file, or else to the defaults: zero3, no offload.
    sharding: Sharding | None = None
    cpu_offload: bool | None = None
    shard_size: Count | None = None
    deepspeed_config: Location | None = None
    timeout_minutes: Positive = 30.0

    def __post_init__(self) -> None:
        if self.shard_size is not None and self.sharding != "hybrid":
            raise SettingError("shard_size", "applies only with parallel.sharding=hybrid.")

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)


@dataclass(frozen=True, kw_only=True)
class OptimizerParameters:
    """Null leaves a parameter at PyTorch's default."""

    lr: Positive
    weight_decay: NonNegative | None = None
    betas: tuple[Decay, Decay] | None = None
    eps: Positive | None = None
    momentum: Fixed[Decay | None] = None


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    target: Fixed[Optimizer] = "torch.optim.AdamW"
    params: OptimizerParameters

    def __post_init__(self) -> None:
        foreign = {"torch.optim.SGD": ["betas", "eps"], "torch.optim.Muon": []}
        for name in foreign.get(self.target, ["momentum"]):
            if getattr(self.params, name) is not None:
                raise SettingError(f"params.{name}", f"does not apply to {self.target}: use null.")


@dataclass(frozen=True, kw_only=True)
class ScheduleParameters:
    lr_max: Positive
    lr_min: NonNegative = 0.0
    warmup_steps: Whole = 0
    # Null means the length of the run.
    max_steps: Count | None = None

    def __post_init__(self) -> None:
        if self.lr_min > self.lr_max:
            raise SettingError("lr_min", f"must not exceed lr_max, which is {self.lr_max}.")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    target: Literal["CosineLR", "diffnext.engine.lr_scheduler.CosineLR"] = "CosineLR"
    params: ScheduleParameters


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """For a recipe's own group to extend. Rank 0 trains the whole network."""

    lora_rank: Fixed[Whole] = 0
    lora_alpha: Fixed[Positive | None] = None

    def __post_init__(self) -> None:
        if self.lora_alpha is not None and not self.lora_rank:
            raise SettingError("lora_alpha", "applies only with lora_rank above 0.")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 1.0


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """How a recipe's files are read. A change to the rows or their order stops a resume."""

    caption_field: Text = "caption"
    filter: Text | None = None
    skip_bad_rows: bool = False
    num_workers: Whole | None = None
    cache_dir: Location | None = None
    # For files that tokenstream finds ambiguous. Null lets it detect, or use its default.
    format: Text | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    decimal_comma: bool | None = None
    encoding: Text | None = None
    max_row_bytes: Count | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A recipe's settings extend this class with groups of their own."""

    recipe: Fixed[str]
    experiment: ExperimentSettings
    training: TrainingSettings
    parallel: ParallelSettings
