"""Small runs on the golden pairs, and tables that are written without the trainer's help."""

import io
import shlex
import sys
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from diffusers import SD3Transformer2DModel
from safetensors.torch import load_file

from tests.training.support import DATA, ROOT
from trainer import cli

PAIRS = DATA / "dpo/pairs.parquet"
LORA_FILE = "checkpoints/final/pytorch_lora_weights.safetensors"
VERL_ARGUMENTS = shlex.split((ROOT / "configs/verl_offline_dpo.args").read_text())


def small(model):
    """A large eps keeps Adam from magnifying rounding errors in near-zero gradients."""
    return {
        "config": "dpo_sd35_medium",
        "dpo.model": model,
        "dpo.data": PAIRS,
        "dpo.lora_rank": 2,
        "dpo.lora_alpha": 6,
        "dpo.batch_size_per_gpu": 2,
        "dpo.updates_per_step": 2,
        "evaluation.holdout": 0,
        "evaluation.every": 0,
        "dpo.sample_steps": 2,
        "training.mixed_precision": "no",
        "training.max_train_steps": 2,
        "optimizer.params.lr": 0.01,
        "optimizer.params.eps": 0.01,
        "experiment.sample_every": 0,
        "experiment.tensorboard": False,
    }


def command(*arguments):
    """`python -m trainer ARGUMENTS` in this process. Returns its exit status."""
    with (
        patch.object(sys, "argv", ["trainer", *map(str, arguments)]),
        patch.object(cli, "start_logging"),
    ):
        try:
            cli.main()
        except SystemExit as exit:
            return exit.code
    return 0


def transformer(model):
    return SD3Transformer2DModel.from_pretrained(model, subfolder="transformer")


def lora(folder):
    return load_file(folder / LORA_FILE)


def cell(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def tensor(cell):
    return torch.load(io.BytesIO(cell), weights_only=True)


def golden_rows():
    return pq.read_table(PAIRS).to_pylist()


def write_rows(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path
