"""Translate OmniVoice's flat training JSON to the tts recipe's settings, and back."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainer.config import schema
from trainer.config.load import Request, literal, nested
from trainer.config.schema import (
    Count,
    Fraction,
    Location,
    Name,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import Precision, Seed
from trainer.errors import SettingError, UserError
from trainer.io.terminal import log
from trainer.models.omnivoice.settings import AudioConfig, ProcessorSettings
from trainer.recipes.tts.settings import TTSSettings

_WHOLE = ["audio_embeddings", "audio_heads"]


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(ProcessorSettings, AudioConfig):
    """OmniVoice's fields and defaults, so that errors name the key that the user wrote."""

    output_dir: Name | None = None
    data_config: Location | None = None
    llm_name_or_path: Location = "Qwen/Qwen3-0.6B"
    resume_from_checkpoint: Name | None = None
    init_from_checkpoint: Location | None = None
    learning_rate: Positive = 1e-4
    weight_decay: NonNegative = 0.01
    max_grad_norm: float = 1.0
    steps: Count = 300_000
    seed: Seed = 42
    lr_scheduler_type: Literal["cosine", "constant"] = "cosine"
    warmup_type: Literal["ratio", "steps"] = "ratio"
    warmup_ratio: Fraction = 0.03
    warmup_steps: Whole = 2000
    batch_tokens: Count = 8192
    gradient_accumulation_steps: Count = 1
    num_workers: Whole | None = 8
    mixed_precision: Precision = "bf16"
    allow_tf32: bool = True
    use_deepspeed: bool = False
    deepspeed_config: Location | None = None
    attn_implementation: Text = "flex_attention"
    max_sample_tokens: Count = 2000
    min_sample_tokens: Whole = 50
    max_batch_size: Count = 64
    logging_steps: Count = 100
    eval_steps: Whole = 1000
    save_steps: Whole = 10_000
    keep_last_n_checkpoints: int = -1
    use_lora: bool = False
    lora_r: Count = 16
    lora_alpha: Positive = 32
    lora_dropout: Fraction = 0.05
    lora_bias: Literal["none"] = "none"
    lora_target_modules: Text | list[Text] | None = None
    lora_modules_to_save: list[Text] | None = None

    def __post_init__(self) -> None:
        if self.use_lora and sorted(self.lora_modules_to_save or _WHOLE) != _WHOLE:
            raise SettingError(
                "lora_modules_to_save", f"must be {_WHOLE}: those two always train whole."
            )


_DEFAULTS = TrainingConfig()
_FIELDS = [entry.name for entry in dataclasses.fields(TrainingConfig)]
_SAME_NAME = {
    "model": "llm_name_or_path init_from_checkpoint",
    "batching": "max_sample_tokens min_sample_tokens max_batch_size",
    "lr_scheduler.params": "warmup_type warmup_ratio warmup_steps",
    "training": "seed gradient_accumulation_steps mixed_precision allow_tf32",
    "tts": "data_config",
    "dataloader": "num_workers",
    "experiment": "output_dir",
    "parallel": "deepspeed_config",
}
_KEYS = {
    **{entry.name: f"model.{entry.name}" for entry in dataclasses.fields(AudioConfig)},
    **{entry.name: f"processor.{entry.name}" for entry in dataclasses.fields(ProcessorSettings)},
    **{name: f"{group}.{name}" for group, names in _SAME_NAME.items() for name in names.split()},
    "learning_rate": "optimizer.params.lr",
    "weight_decay": "optimizer.params.weight_decay",
    "max_grad_norm": "tts.grad_clip",
    "steps": "training.max_train_steps",
    "lr_scheduler_type": "lr_scheduler.target",
    "batch_tokens": "batching.batch_tokens_per_gpu",
    "logging_steps": "experiment.log_every",
    "eval_steps": "evaluation.every",
    "save_steps": "experiment.save_every",
    "keep_last_n_checkpoints": "experiment.keep_last",
}


def certainty(request: Request) -> float:
    """Return 0.5 for a likely OmniVoice file, since other programs share some of its names."""
    names = request.data.keys() | request.overrides.keys()
    known = sum(name in _FIELDS for name in request.data)
    is_mostly_known = request.path.suffix.lower() == ".json" and 2 * known > len(request.data)
    return 0.5 if is_mostly_known or names & {"data_config", "tts.data_config"} else 0


def translate(request: Request) -> Request:
    """Translate a request, which may name OmniVoice's fields or, with a dot, our own settings."""
    ours = {key: text for key, text in request.overrides.items() if "." in key}
    theirs = {key: text for key, text in request.overrides.items() if "." not in key}
    config = dataclasses.replace(request, overrides=theirs).settings(TrainingConfig)
    values = {key: getattr(config, name) for name, key in _KEYS.items()}
    values["tts.grad_clip"] = max(0, config.max_grad_norm)
    values["experiment.keep_last"] = max(0, config.keep_last_n_checkpoints)
    values |= _attention(config.attn_implementation) | _lora(config)
    if config.use_deepspeed != bool(config.deepspeed_config):
        log.warning(
            "As in OmniVoice, use_deepspeed and deepspeed_config apply only when both are set."
        )
        values["parallel.deepspeed_config"] = None
    if config.resume_from_checkpoint:
        values |= _resume(
            Path(config.resume_from_checkpoint).expanduser(),
            ours.get("experiment.output_dir", config.output_dir),
        )
    data = nested({key: value for key, value in values.items() if value is not None})
    return Request(request.path, literal(data), ours)


def training_config(settings: TTSSettings) -> dict[str, Any]:
    """Return a checkpoint's train_config.json: the run's settings that OmniVoice has too."""
    values = schema.flatten(settings)
    content = {name: values[key] for name, key in _KEYS.items()}
    grouped = "eager" if values["tts.attention"] == "eager" else "sdpa"
    content |= {
        "weight_decay": 0.01 if content["weight_decay"] is None else content["weight_decay"],
        "keep_last_n_checkpoints": content["keep_last_n_checkpoints"] or -1,
        "attn_implementation": "flex_attention" if values["batching.mode"] == "packed" else grouped,
        "use_deepspeed": bool(content["deepspeed_config"]),
        "resume_from_checkpoint": None,
        "lr_scheduler_type": "constant" if settings.lr_scheduler.is_constant else "cosine",
        "warmup_type": content["warmup_type"] or ("steps" if content["warmup_steps"] else "ratio"),
    }
    # The weights beside it have any adapter merged in.
    return {name: content[name] for name in _FIELDS if "lora" not in name}


def _lora(config: TrainingConfig) -> dict[str, Any]:
    if not config.use_lora:
        changed = [name for name in _FIELDS if getattr(config, name) != getattr(_DEFAULTS, name)]
        if idle := [name for name in changed if name.startswith("lora_")]:
            log.warning(f"These have no effect without use_lora=true: {', '.join(idle)}.")
        return {}
    if config.lora_dropout:
        log.warning(f"lora_dropout={config.lora_dropout:g} has no effect: no dropout is applied.")
    return {
        "model.lora_rank": config.lora_r,
        "model.lora_alpha": config.lora_alpha,
        "model.lora_targets": config.lora_target_modules,
    }


def _attention(implementation: str) -> dict[str, str]:
    if implementation == "flex_attention":
        return {"batching.mode": "packed", "tts.attention": "auto"}
    if implementation not in ("sdpa", "eager"):
        log.warning(
            f"attn_implementation={implementation} gives length-grouped batches, as in OmniVoice. "
            "Their attention runs through sdpa."
        )
        implementation = "sdpa"
    return {"batching.mode": "grouped", "tts.attention": implementation}


def _resume(checkpoint: Path, output_dir: str | None) -> dict[str, Any]:
    if not checkpoint.is_dir():
        raise UserError(f"resume_from_checkpoint: there is no folder {checkpoint}.")
    checkpoint = checkpoint.resolve()
    step, run = re.fullmatch(r"step-(\d+)", checkpoint.name), checkpoint.parent.parent
    if not step:
        raise UserError(
            f"resume_from_checkpoint: {checkpoint} is not one of a run's checkpoints/step-N "
            "folders, and OmniVoice's own optimiser state (optimizer.bin) cannot be resumed. "
            "Give it as init_from_checkpoint instead, to start from its weights."
        )
    if output_dir and Path(output_dir).expanduser().resolve() != run:
        raise UserError(
            f"resume_from_checkpoint: a run continues in its own folder, so output_dir must be "
            f"{run}. To start another from its weights, export it and use init_from_checkpoint."
        )
    return {"experiment.output_dir": str(run), "experiment.resume_iter": int(step[1])}
