"""The versions of all stored formats, and the migrations that open what earlier releases stored.

Migrations run at load, so the rest of the trainer sees only today's formats.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.load import nested
from trainer.errors import UserError
from trainer.io.files import read_json, write_json

Json = dict[str, Any]

# For each recipe, the keys that the first release stored, and today's.
RENAMED_SETTINGS = {
    "distill": {
        "evaluation.prompts": "evaluation.data",
        "prompt_dataloader.holdout": "evaluation.holdout",
    },
    "dpo": {
        "dpo.validation_data": "evaluation.data",
        "dpo.holdout": "evaluation.holdout",
        "dpo.validate_every": "evaluation.every",
        "dpo.validate_at_start": "evaluation.at_start",
        "dpo.validate_at_end": "evaluation.at_end",
    },
    "science_lm": {
        "science_lm.micro_batch_size": "science_lm.batch_size_per_gpu",
        "science_lm.eval_files": "evaluation.data",
        "science_lm.holdout": "evaluation.holdout",
        "science_lm.eval_every": "evaluation.every",
        "lr_scheduler.warmup_steps": "lr_scheduler.params.warmup_steps",
        "lr_scheduler.final_ratio": "lr_scheduler.params.final_ratio",
    },
    "text_diffusion": {
        "text_diffusion.batch_size": "text_diffusion.global_batch_size",
        "text_diffusion.test_data": "evaluation.data",
        "text_diffusion.holdout": "evaluation.holdout",
        "evaluation.when_finished": "evaluation.at_end",
    },
    "tts": {
        "batching.batch_tokens": "batching.batch_tokens_per_gpu",
        "tts.eval_every": "evaluation.every",
        "tts.eval_samples": "evaluation.samples",
        "lr_scheduler.type": "lr_scheduler.target",
        "lr_scheduler.warmup_type": "lr_scheduler.params.warmup_type",
        "lr_scheduler.warmup_ratio": "lr_scheduler.params.warmup_ratio",
        "lr_scheduler.warmup_steps": "lr_scheduler.params.warmup_steps",
    },
}


@dataclass(frozen=True)
class Format:
    """A versioned JSON format."""

    version: int
    # Turns the content of any readable version into today's.
    upgrade: Callable[[Json], Json] = dict
    key: str = "format_version"

    def check(self, stored: Mapping[str, Any], origin: object, damaged: type = UserError) -> None:
        """Refuse a version that this release cannot read."""
        version = stored.get(self.key)
        if type(version) is not int or version < 1:
            raise damaged(f"{origin} is damaged: its {self.key} is {version!r}.")
        if version > self.version:
            raise UserError(
                f"{origin} has format {version}, from a newer release; this one reads up to "
                f"{self.version}. Upgrade tokenstream-trainer."
            )

    def load(self, stored: Mapping[str, Any], origin: object) -> Json:
        """Return stored content in today's form, without its version."""
        self.check(stored, origin)
        return self.upgrade({key: value for key, value in stored.items() if key != self.key})

    def dump(self, content: Mapping[str, Any]) -> Json:
        return {self.key: self.version, **content}

    def read(self, path: Path) -> Json:
        return self.load(read_json(path), path)

    def write(self, path: Path, content: Mapping[str, Any]) -> None:
        write_json(path, self.dump(content))


def upgrade_config(config: Json) -> Json:
    """Give the content of a run's config.yaml today's keys."""
    groups = {name: dict(group) for name, group in config.items() if isinstance(group, dict)}
    groups.get("distill", {}).pop("pairing_pull", None)
    moved = {}
    for old, new in RENAMED_SETTINGS.get(str(config.get("recipe")), {}).items():
        group, name = old.split(".")
        if name in groups.get(group, ()):
            moved[new] = groups[group].pop(name)
    for name, values in nested(moved).items():
        groups[name] = groups.get(name, {}) | values
    return config | groups


def upgrade_metrics(lines: str) -> str:
    """Give the held-out scores in metrics.jsonl today's prefix."""
    return lines.replace('"val/', '"eval/')


def file_lone_evaluation(latest: Path, file_of: Callable[[int, bool], Path]) -> None:
    """Copy an eval.json to its step's own file, in a run that has no such files yet."""
    if latest.exists() and not any(file_of(0, False).parent.glob("*.json")):
        scores = read_json(latest)
        write_json(file_of(scores.get("step", 0), scores.get("ema", False)), scores)


def rename_vbench_file(path: Path, prompt: str, number: int) -> None:
    """Move a sample to `path` if it is filed under its prompt with the spaces at the ends."""
    if prompt != prompt.strip() and "/" not in prompt and not path.exists():
        with suppress(OSError):
            path.with_name(f"{prompt}-{number}.mp4").rename(path)


def sampling_as_hashed(teacher: Json) -> Json:
    """Return a teacher's sampling record in format 1, which the stored basis of scores hashes."""
    newer = ("times", "given_frames")
    return {key: value for key, value in teacher.items() if key not in newer} | {SAMPLING.key: 1}


def _upgrade_checkpoint(manifest: Json) -> Json:
    parts = manifest["values"]
    run = parts.get("run", {})
    run.setdefault("worse_in_a_row", 0)
    settings = run.get("settings", {})
    for old, new in RENAMED_SETTINGS.get(settings.get("recipe"), {}).items():
        if old in settings:
            settings[new] = settings.pop(old)
    for learner in (part for part in parts.values() if "finite_in_a_row" in part):
        not_skipped = manifest["step"] - learner["skipped"]
        learner.setdefault("applied", max(learner["finite_in_a_row"], not_skipped))
    if settings.get("recipe") == "tts":
        unknown = {"are_all": False, "has_unknown_labels": True}
        parts["recipe"] = {"codec": None, "languages": unknown} | parts.get("recipe", {})
    return manifest


def _upgrade_target(origin: Json) -> Json:
    pool = {"motion_column": None, "pool_steps": None} | origin["pool"]
    fit = {"image_to_video": False, "target_kl_share": 0.0} | origin["fit"]
    return origin | {"pool": pool, "fit": fit}


def _upgrade_benchmark(record: Json) -> Json:
    if isinstance(settings := record.get("settings"), dict):
        newer = {"times": None, "given_frames": 0}
        record["settings"] = newer | settings | {SAMPLING.key: SAMPLING.version}
    return record


CHECKPOINT = Format(1, _upgrade_checkpoint)
GLOBAL_BATCH = Format(1)
SAMPLING = Format(3)
TARGET = Format(2, _upgrade_target)
BENCHMARK = Format(1, _upgrade_benchmark)
ENCODED_FOLDER = Format(2)
COMPARED_CLIPS = Format(1)
TTS_RECORD = Format(1)
TEXT_SAMPLING = Format(1, key="version")
PACKED_STREAM = Format(1, key="version")
CURRICULUM_STREAM = Format(1, key="version")
