"""Small runs on the golden checkpoint, in this process."""

import json
import os
from pathlib import Path

import torch

from trainer.config.load import read_request
from trainer.engine.loop import train
from trainer.recipes import load_recipe

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
GOLDEN = DATA / "ursa"
TEACHER = GOLDEN / "checkpoint"
PROMPTS = DATA / "training/prompts.txt"
# Not ours to ship; see tests/stream/test_public_files.py.
REAL_PROMPTS = Path(os.environ.get("TOKENSTREAM_TEST_FILES", "absent")) / "prompts"

# Overrides of distill_dimo.yaml. Rates are high, so that a wrong update shows within a few
# steps; eps is too, so that Adam does not magnify rounding errors in near-zero gradients.
SMALL = {
    "config": "distill_dimo",
    "distill.teacher_ckpt": TEACHER,
    "distill.prompt_source": PROMPTS,
    "distill.num_frames": 2,
    "distill.height": 4,
    "distill.width": 6,
    "distill.max_prompt_length": 8,
    "distill.batch_size_per_gpu": 4,
    "distill.teacher_cfg_scale": 3.0,
    "distill.teacher_cfg_warmup_steps": 0,
    "distill.p_init_mix_ratio": 0.5,
    "distill.t_curriculum_steps": 4,
    "distill.kd_min_t": 0.4,
    "training.mixed_precision": "no",
    "training.max_train_steps": 3,
    "training.activation_checkpointing": False,
    "optimizer_student.params.lr": 0.01,
    "optimizer_student.params.eps": 0.001,
    "optimizer_aux.params.lr": 0.02,
    "optimizer_aux.params.eps": 0.001,
    "lr_scheduler.params.warmup_steps": 1,
    "lr_scheduler.params.max_steps": 10,
    "experiment.log_every": 1,
    "experiment.sample_every": 0,
    "experiment.tensorboard": False,
}
TIMINGS = (
    *("mfu", "tokens_per_second", "step_seconds", "data_wait_seconds"),
    *("peak_memory_gib", "reserved_memory_gib", "allocator_retries"),
)


def arguments(folder, changes=None, base=SMALL):
    settings = {**base, "experiment.output_dir": folder, **(changes or {})}
    return [f"{key}={value}" for key, value in settings.items()]


def load(folder, changes=None, base=SMALL):
    config, *overrides = arguments(folder, changes, base)
    return load_recipe(read_request(config.removeprefix("config="), overrides))


def run(folder, changes=None, base=SMALL):
    return train(*load(folder, changes, base))


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def repeatable_metrics(folder):
    return [{k: v for k, v in line.items() if k not in TIMINGS} for line in metrics(folder)]


def student(folder, name="student.pt"):
    return torch.load(folder / "checkpoints/final" / name, weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_same_training(folder, reference):
    """Equal but for the order of additions."""
    torch.testing.assert_close(student(folder), student(reference), rtol=0, atol=2e-5)
    names = ("loss", "loss_aux", "student_grad_norm", "aux_grad_norm", "code_entropy")
    got, wanted = (
        [[line[name] for name in names] for line in metrics(run)] for run in (folder, reference)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-6)
