"""The settings that every recipe shares. The text under a field is its entry in the manual."""

import math
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from trainer.config.schema import (
    Count,
    Decay,
    Files,
    Fixed,
    Fraction,
    Location,
    Name,
    NonNegative,
    Positive,
    Rule,
    Text,
    Whole,
    up_to,
)
from trainer.errors import SettingError, UserError
from trainer.io.limits import MAX_PROMPT_TOKENS, MAX_SAMPLER_STEPS
from trainer.io.locations import is_url

Precision = Literal["no", "fp32", "bf16", "fp16"]
Sharding = Literal["replicated", "zero2", "zero3", "hybrid"]
Device = Literal["auto", "cpu", "cuda", "mps"]
Backend = Literal["auto", "triton", "torch"]
Attention = Literal["cudnn", "flash4", "flash3", "flash", "efficient", "math"]
Optimizer = Literal["torch.optim.AdamW", "torch.optim.Adam", "torch.optim.SGD", "torch.optim.Muon"]
Schedule = Literal["cosine", "constant", "CosineLR", "diffnext.engine.lr_scheduler.CosineLR"]
PromptLength = Annotated[int, up_to(MAX_PROMPT_TOKENS)]
SamplerSteps = Annotated[int, up_to(MAX_SAMPLER_STEPS)]
Seed = Annotated[int, Rule(lambda value: 0 <= value < 2**63, "from 0 to 2^63 - 1")]


@dataclass(frozen=True, kw_only=True)
class ExperimentSettings:
    name: Name = "run"
    """Names the run's folder and its charts."""
    output_dir: Name = "experiments/${experiment.name}"
    """The run's folder."""
    log_every: Count = 10
    """Steps between lines of metrics."""
    save_every: Whole = 1000
    """Steps between checkpoints; 0 saves only at a stop or the end."""
    save_every_minutes: NonNegative = 30.0
    """The most work that a crash can lose. If no checkpoint is due for this long, an interim one is
    saved, which the next replaces. 0, or a `save_every` of 0, saves none."""
    keep_last: Whole = 3
    """Checkpoints to keep; 0 keeps all."""
    export_checkpoints: bool = False
    """Also export each checkpoint, as the `export` command would, to `step-N/export`."""
    save_optimizer_state: bool = True
    """False makes checkpoints smaller and a resume inexact: the optimiser starts afresh."""
    save_scheduler_state: bool = True
    """False makes a resume inexact: the schedule starts again, with its warm-up."""
    checkpoint_dir: Name = "checkpoints"
    """Where checkpoints go: an absolute path, or one within the run's folder. Each run needs its
    own."""
    tensorboard_dir: Name = "tensorboard"
    """Where TensorBoard's logs go: an absolute path, or one within the run's folder."""
    resume: bool = True
    """Continue from a checkpoint if there is one. False starts afresh, and moves the earlier
    results to `set-aside-N/`."""
    resume_iter: Whole = 0
    """The step to go back to, once; 0 is the newest."""
    allow_changed_data: bool = False
    """Continue although the data's rows have changed, such as after mending one."""
    sample_every: Whole | None = None
    """Steps between previews in `samples/`; 0 is never, and null is `save_every`."""
    time_limit_minutes: Positive | None = None
    """Save and stop after this long."""
    tensorboard: bool = True
    """Log to TensorBoard."""
    wandb_project: Name | None = None
    """Also log to this wandb project. The `wandb` extra installs the library."""

    def __post_init__(self) -> None:
        for name in ("output_dir", "checkpoint_dir", "tensorboard_dir"):
            if is_url(getattr(self, name)):
                raise SettingError(
                    name, "must be a folder on this machine. Only data can be remote."
                )
        if self.resume_iter and not self.resume:
            raise SettingError("resume_iter", "does not apply with experiment.resume=false.")

    @property
    def seconds_between_saves(self) -> float:
        return 60 * self.save_every_minutes if self.save_every else 0

    def steps_between_previews(self, run_length: int) -> int:
        return (self.save_every or run_length) if self.sample_every is None else self.sample_every

    @property
    def folder(self) -> Path:
        return Path(self.output_dir).expanduser()


@dataclass(frozen=True, kw_only=True)
class KernelSettings:
    """The part of the `training` group that applies to any model, with or without its run."""

    attention: list[Attention] | None = None
    """Attention back ends in order of preference, such as `[flash3, flash]`. Null leaves it to the
    model."""
    compile: bool = False
    """Run each block through `torch.compile`."""

    def precision_on(self, device_type: str) -> Precision:
        return "bf16" if device_type == "cuda" else "no"


@dataclass(frozen=True, kw_only=True)
class InferenceSettings(KernelSettings):
    """The part of the `training` group for a model that samples in the precision of training."""

    mixed_precision: Precision = "no"
    """`no` or `fp32`, `bf16`, or `fp16` with loss scaling. Trained weights stay in fp32."""

    def precision_on(self, device_type: str) -> Precision:
        return self.mixed_precision


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(KernelSettings):
    """The part of the `training` group that applies to scoring a model without its run."""

    seed: Fixed[Seed] = 0
    """The seed of the data order and of every random draw."""
    device: Device = "auto"
    """`auto` is `cuda` if there is a GPU, and otherwise `cpu`. `mps` must be named."""
    loss_backend: Backend = "auto"
    """How the fused losses run: `triton`, `torch`, or `auto` to choose by device."""


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(InferenceSettings, ScoringSettings):
    max_train_steps: Count
    """The number of updates in the run."""
    gradient_accumulation_steps: Count = 1
    """Micro-batches per update on each GPU."""
    allow_tf32: bool = False
    """Let a GPU run fp32 matmuls in TF32."""
    activation_checkpointing: bool | Literal["auto"] = True
    """Recompute each of the network's blocks in the backward pass, to save memory. `auto`
    recomputes only as many as it must."""
    memory_budget_gib: Positive | None = None
    """The memory per GPU that a run may plan to fill. Null is 90% of a GPU, and no budget on a
    CPU."""
    fused_optimizer: bool = True
    """Use PyTorch's fused Adam or AdamW."""
    ema_decay: Fixed[Decay] = 0.0
    """The decay of an exponential moving average (EMA) of the weights; 0 keeps none."""
    max_skipped_updates: Count = 10
    """Stop after this many non-finite gradients in a row."""
    split_special_tokens: Fixed[bool | None] = None
    """If true, text that spells a control token, such as the end-of-text token, stays ordinary text
    in `distill`, `denoise`, `preference` and `tts`. Null is true in a new run, and leaves a run in
    progress as it began."""


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    sharding: Sharding | None = None
    """`replicated`, `zero2`, `zero3` or `hybrid`. Null takes it from `deepspeed_config`, or else is
    `zero3`."""
    cpu_offload: bool | None = None
    """Keep weights, gradients and optimiser state in host memory. Null takes it from
    `deepspeed_config`, or else is false."""
    shard_size: Count | None = None
    """For `hybrid`: how many ranks share one copy of the weights. Null is the ranks of one node."""
    deepspeed_config: Location | None = None
    """A DeepSpeed JSON or accelerate YAML to take the stage and offload from."""
    timeout_minutes: Positive = 30.0
    """How long ranks wait for each other."""

    def __post_init__(self) -> None:
        if self.shard_size is not None and self.sharding != "hybrid":
            raise SettingError("shard_size", "applies only with parallel.sharding=hybrid.")

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)


@dataclass(frozen=True, kw_only=True)
class OptimizerParameters:
    lr: Positive
    """The peak learning rate."""
    weight_decay: NonNegative | None = None
    """The weight decay. Null is PyTorch's default."""
    betas: tuple[Decay, Decay] | None = None
    """Adam's two decay rates. Null is PyTorch's default."""
    eps: Positive | None = None
    """Added to Adam's denominator. Null is PyTorch's default."""
    momentum: Fixed[Decay | None] = None
    """The momentum of SGD or Muon. Null is PyTorch's default."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """An optimiser's class and its parameters."""

    target: Fixed[Optimizer] = "torch.optim.AdamW"
    """`torch.optim.AdamW`, `torch.optim.Adam`, `torch.optim.SGD` or `torch.optim.Muon`. No other
    class can be named."""
    params: OptimizerParameters

    def __post_init__(self) -> None:
        foreign = {"torch.optim.SGD": ["betas", "eps"], "torch.optim.Muon": []}
        for name in foreign.get(self.target, ["momentum"]):
            if getattr(self.params, name) is not None:
                raise SettingError(f"params.{name}", f"does not apply to {self.target}: use null.")


@dataclass(frozen=True, kw_only=True)
class ScheduleParameters:
    warmup_steps: Whole = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Fraction = 0.0
    """The same, as a share of the run."""
    warmup_type: Literal["steps", "ratio"] | None = None
    """Which of the two applies, `steps` or `ratio`. Null takes the one that is above 0."""
    final_ratio: Fraction = 0.0
    """Where the cosine ends, as a share of the peak."""
    lr_max: Positive | None = None
    """Only a unit for `lr_min`: the peak is each optimiser's own `lr`."""
    lr_min: NonNegative = 0.0
    """Another way to say where the cosine ends: at `lr_min` / `lr_max` of the peak."""
    max_steps: Count | None = None
    """The step at which the cosine ends. Null is the run's length."""

    def __post_init__(self) -> None:
        if self.warmup_steps and self.warmup_ratio and not self.warmup_type:
            raise SettingError("warmup_ratio", "and warmup_steps are both set: make one of them 0.")
        if self.lr_min and not self.lr_max:
            raise SettingError("lr_min", "needs lr_max. Give that too, or final_ratio instead.")
        if self.lr_min and self.final_ratio:
            raise SettingError("final_ratio", "and lr_min are both set: make one of them 0.")
        if self.lr_min > self.peak:
            raise SettingError("lr_min", f"must not exceed lr_max, which is {self.lr_max}.")

    @property
    def peak(self) -> float:
        return self.lr_max or 1.0

    @property
    def floor(self) -> float:
        return self.lr_min or self.final_ratio * self.peak

    def warmup(self, run_length: int) -> int:
        by_ratio = self.warmup_type == "ratio" if self.warmup_type else not self.warmup_steps
        return math.ceil(run_length * self.warmup_ratio) if by_ratio else self.warmup_steps


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """A learning-rate schedule: a warm-up, and what follows it."""

    target: Schedule = "CosineLR"
    """What follows the warm-up: `constant`, or `cosine`, also known as `CosineLR`."""
    params: ScheduleParameters

    @property
    def is_constant(self) -> bool:
        return self.target == "constant"


@dataclass(frozen=True, kw_only=True)
class AdapterSettings:
    """LoRA's settings. The group that names a recipe's model extends this class."""

    _alpha_per_rank: ClassVar[int] = 1

    lora_rank: Fixed[Whole] = 0
    """Above 0, train LoRA adapters of this rank; 0 trains every weight."""
    lora_alpha: Fixed[Positive | None] = None
    """An adapter's output is scaled by this over the rank. Null is the rank."""

    def __post_init__(self) -> None:
        for name in ("lora_alpha", "lora_targets"):
            if getattr(self, name, None) and not self.rank:
                raise SettingError(name, "applies only with lora_rank above 0.")

    @property
    def rank(self) -> int:
        return self.lora_rank

    @property
    def alpha(self) -> float:
        return self.lora_alpha or self._alpha_per_rank * self.rank

    @property
    def lora_scale(self) -> float:
        return self.alpha / self.rank if self.rank else 1.0


@dataclass(frozen=True, kw_only=True)
class PeftSettings(AdapterSettings):
    """LoRA on layers of the user's choice."""

    _alpha_per_rank: ClassVar[int] = 2

    lora_alpha: Fixed[Positive | None] = None
    """An adapter's output is scaled by this over the rank. Null is twice the rank."""
    lora_targets: Fixed[Text | list[Text] | None] = None
    """Endings of module names, a regular expression, or `all-linear`. Null is the blocks' linear
    layers."""


@dataclass(frozen=True, kw_only=True)
class HeldOutSettings:
    """The data that a run is scored on. A recipe's `evaluation` group extends this class."""

    data: Files | None = None
    """Files to evaluate on. The loader's `filter` does not apply to them."""
    holdout: Fixed[Whole] = 0
    """Rows of the training data to evaluate on, and not train on."""

    @property
    def has_data(self) -> bool:
        return bool(self.data) or self.holdout != 0

    def check_source(self, training_data: object) -> None:
        if self.holdout and isinstance(training_data, dict):
            raise SettingError(
                "evaluation.holdout", "cannot be used with a mixture. Give evaluation.data."
            )

    def require_data(self) -> None:
        if not self.has_data:
            raise UserError("This run held nothing out to score. Give evaluation.data=FILE.")


@dataclass(frozen=True, kw_only=True)
class PeriodicEvaluationSettings(HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""

    def __post_init__(self) -> None:
        if self.every and not self.has_data:
            raise SettingError("every", "needs evaluation.data or evaluation.holdout.")


@dataclass(frozen=True, kw_only=True)
class LoaderSettings:
    """How a recipe's files are read. A change to the rows or their order stops a resume."""

    caption_field: Text = "caption"
    """The text column."""
    filter: Text | None = None
    """An SQL condition that rows must meet, such as `aesthetic_score > 4.5`."""
    skip_bad_rows: bool = False
    """Skip and count bad rows instead of stopping."""
    num_workers: Whole | None = None
    """Reader threads; 0 means one, and null is tokenstream's default."""
    cache_dir: Location | None = None
    """Where indexes and copies of remote files go. Nodes that share it make them once."""
    format: Text | None = None
    """The files' format, such as `csv` or `jsonl`, where their names do not say."""
    delimiter: str | None = None
    """The character between a table's fields. Null detects it."""
    quoting: bool | None = None
    """Whether quotes enclose a table's fields. Null detects it."""
    escape: Text | None = None
    """The character before a quote within a field, such as Spark's backslash."""
    decimal_comma: bool | None = None
    """Whether a table writes 4.5 as `4,5`. Null detects it."""
    encoding: Text | None = None
    """The text encoding of files that are not UTF-8 or UTF-16."""
    max_row_bytes: Count | None = None
    """The longest row to accept. Null is 16 MiB."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A recipe's settings extend this class with groups of their own."""

    recipe: Fixed[str]
    """What to train. A file that has a group of that name may leave it out."""
    experiment: ExperimentSettings
    training: TrainingSettings
    parallel: ParallelSettings

    @property
    def states_global_batch(self) -> bool:
        """Whether the batch is given for all ranks together, so that their number leaves it be."""
        return False
