"""Vortex's flat training configuration as the science_lm recipe's settings."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from trainer.config import schema
from trainer.config.load import Request, literal, nested
from trainer.config.schema import Count, Decay, Location, Name, NonNegative, Positive, Rule, Whole
from trainer.config.settings import Device
from trainer.io.terminal import log
from trainer.recipes.science_lm.settings import (
    Corpus,
    LossWeights,
    Stage,
    check_stages,
    usual_stages,
)

_PRECISIONS = {
    **dict.fromkeys(("bfloat16", "bf16"), "bf16"),
    **dict.fromkeys(("float16", "fp16", "half"), "fp16"),
    **dict.fromkeys(("float32", "fp32"), "no"),
}
_OPTIMIZERS = {"adamw": "torch.optim.AdamW", "adam": "torch.optim.Adam"}

_Dtype = Annotated[
    str,
    Rule(lambda name: name.removeprefix("torch.") in _PRECISIONS, "bfloat16, float16 or float32"),
]
_Optimizer = Annotated[str, Rule(lambda name: name.lower() in _OPTIMIZERS, "AdamW or Adam")]


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Vortex's keys and defaults, so that errors name the key that the user wrote."""

    # Vortex has no keys for these four.
    model_name_or_path: Location
    train_files: Corpus
    eval_files: Corpus | None = None
    sequence_length: Count | None = None

    learning_rate: Positive = 3e-4
    weight_decay: NonNegative = 0.1
    beta1: Decay = 0.9
    beta2: Decay = 0.95
    clip_grad_norm: NonNegative = 1.0
    global_batch_size: Count | None = None
    micro_batch_size: Count = 8
    gradient_accumulation_steps: Count = 4
    max_steps: Count = 100_000
    warmup_steps: Whole = 2000
    save_interval: Whole = 5000
    eval_interval: Whole = 1000
    log_interval: Count = 100
    use_amp: bool = True
    amp_dtype: _Dtype = "torch.bfloat16"
    optimizer: _Optimizer = "AdamW"
    use_fused: bool = True
    curriculum_stages: list[Stage] = field(default_factory=usual_stages)
    loss_weights: LossWeights
    checkpoint_dir: Name = "checkpoints"
    save_optimizer_state: bool = True
    save_scheduler_state: bool = True
    log_dir: Name = "logs"
    use_wandb: bool = False
    wandb_project: Name = "vortex-scientific"
    num_workers: Whole = 8
    prefetch_factor: Whole | None = 2
    pin_memory: bool = True
    device: Device = "cuda"
    use_mps: bool = False
    quantization: Literal["int8", "int4"] | None = None

    def __post_init__(self) -> None:
        check_stages(self.curriculum_stages)


_FIELDS = {entry.name for entry in dataclasses.fields(TrainingConfig)}
# No other program's file that we read has any of these.
_TELLTALES = {"curriculum_stages", "loss_weights", "model_name_or_path", "train_files", "use_mps"}
_SAME_NAME = {
    "science_lm": "train_files sequence_length global_batch_size",
    "model": "quantization",
    "training": "gradient_accumulation_steps",
    "lr_scheduler.params": "warmup_steps",
    "experiment": "save_optimizer_state save_scheduler_state",
    "dataloader": "num_workers pin_memory",
}
_KEYS = {
    **{name: f"{group}.{name}" for group, names in _SAME_NAME.items() for name in names.split()},
    "model_name_or_path": "model.name_or_path",
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "clip_grad_norm": "science_lm.grad_clip",
    "max_steps": "training.max_train_steps",
    "save_interval": "experiment.save_every",
    "eval_interval": "evaluation.every",
    "eval_files": "evaluation.data",
    "micro_batch_size": "science_lm.batch_size_per_gpu",
    "log_interval": "experiment.log_every",
    "use_fused": "training.fused_optimizer",
}
# Keys that are converted on their way to a setting, or share one.
_DERIVED = {
    **dict.fromkeys(("device", "use_mps"), "training.device"),
    **dict.fromkeys(("use_amp", "amp_dtype"), "training.mixed_precision"),
    **dict.fromkeys(("beta1", "beta2"), "optimizer.params.betas"),
    **dict.fromkeys(("use_wandb", "wandb_project"), "experiment.wandb_project"),
    "checkpoint_dir": "experiment.checkpoint_dir",
    "log_dir": "experiment.tensorboard_dir",
    "optimizer": "optimizer.target",
    "prefetch_factor": "dataloader.prefetch_steps",
}
_REQUIRED = ("model_name_or_path", "train_files")


def certainty(request: Request) -> float:
    """Return 1 for a Vortex file: it has any of the telltale keys, and none of our groups."""
    if {"recipe", "experiment", "training"} & request.data.keys():
        return 0
    return 1 if _TELLTALES & (request.data.keys() | request.overrides.keys()) else 0


def translate(request: Request) -> Request:
    """Translate a request, which may name Vortex's keys or, with a dot, our own settings."""
    ours_in_file, theirs_in_file = _split(request.data)
    ours, theirs = _split(request.overrides)
    overridden = {(_KEYS | _DERIVED).get(name) for name in theirs}
    ours = {k: _as_argument(v) for k, v in ours_in_file.items() if k not in overridden} | ours
    if "device" in theirs:  # Or the file would overrule the argument.
        theirs_in_file.pop("use_mps", None)
    # What is required may be given under either name.
    stand_ins = {
        name: "given" for name in _REQUIRED if any(k.startswith(_KEYS[name]) for k in ours)
    }
    config = Request(request.path, theirs_in_file, theirs).settings(TrainingConfig, **stand_ins)

    device = ours.get("training.device") or _device(config)
    values = {key: getattr(config, name) for name, key in _KEYS.items()} | {
        "experiment.name": "vortex",
        "experiment.checkpoint_dir": _folder(config.checkpoint_dir, TrainingConfig.checkpoint_dir),
        "experiment.tensorboard_dir": _folder(config.log_dir, TrainingConfig.log_dir),
        "experiment.wandb_project": config.wandb_project if config.use_wandb else None,
        "training.device": device,
        "training.mixed_precision": _precision(config, device),
        "training.loss_backend": "torch" if device == "mps" else "auto",
        "optimizer.target": _OPTIMIZERS[config.optimizer.lower()],
        "optimizer.params.betas": [config.beta1, config.beta2],
        "dataloader.prefetch_steps": config.prefetch_factor or 0,
        "curriculum_stages": schema.flatten(config)["curriculum_stages"],
        "loss_weights": dataclasses.asdict(config.loss_weights),
    }
    if config.quantization and not any(key.startswith("parallel.") for key in ours):
        # What is left to shard is too small to be worth gathering.
        values["parallel.sharding"] = "replicated"
    if "wandb_project" in theirs and not config.use_wandb:
        log.warning("wandb_project has no effect without use_wandb=true.")
    return Request(request.path, nested(literal(values)), ours)


def _split(entries: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split entries into our settings and Vortex's keys."""

    def is_ours(key: object) -> bool:
        group, dot, _ = str(key).partition(".")
        return bool(dot) and group not in ("loss_weights", "train_files", "eval_files")

    ours = {key: value for key, value in entries.items() if is_ours(key)}
    return ours, {key: value for key, value in entries.items() if key not in ours}


def _as_argument(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _folder(place: str, usual: str) -> str:
    """Resolve a folder. The default stays inside the run's, so that runs do not share it."""
    return place if place == usual else str(Path(place).expanduser().absolute())


def _device(config: TrainingConfig) -> str:
    if config.use_mps and config.device == "cpu":
        log.warning("use_mps has no effect with device=cpu.")
        return "cpu"
    return "mps" if config.use_mps else config.device


def _precision(config: TrainingConfig, device: str) -> str:
    if config.use_amp and device == "mps":
        log.warning("use_amp has no effect on the mps device, which trains in fp32.")
        return "no"
    return _PRECISIONS[config.amp_dtype.removeprefix("torch.")] if config.use_amp else "no"
