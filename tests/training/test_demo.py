"""The demo, as a newcomer runs it."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.training.support import ROOT
from trainer.config.load import read_request
from trainer.config.schema import flatten
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes import load_settings

DEMO = ROOT / "python/trainer/demo"
SHORT = (
    "distill={batch_size_per_gpu: 2, teacher_steps: 3, pool_steps: 3, target_samples: 4}",
    *("distill.target_steps=2", "distill.pairing_steps=1", "training.max_train_steps=2"),
    "evaluation={samples_per_prompt: 2, max_prompts: 4}",
)


def demo(folder, *overrides):
    command = [sys.executable, "-m", "trainer", *overrides]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, cwd=folder, env=offline, text=True)
    return output, json.loads((folder / "experiments/video_demo/eval.json").read_text())


def test_the_teacher_is_small_and_no_prompt_repeats():
    assert 0 < sum(p.stat().st_size for p in (DEMO / "garment_teacher").rglob("*")) < 4_000_000
    prompts = (DEMO / "garments.txt").read_text().splitlines()
    assert len(set(prompts)) == len(prompts) > 7000


def method_of(config):
    """A config's settings without its sizes, and with its lengths and rates as proportions."""
    values = flatten(load_settings(read_request(config), is_saved=True))
    gpus, teacher_steps = (8, 50) if config.startswith("ursa") else (1, 30)
    batch = gpus * values["distill.batch_size_per_gpu"]
    pool, rate = values["distill.target_samples"], values["optimizer_aux.params.lr"]
    sizes = ("teacher_ckpt", "prompt_source", "num_frames", "height", "width", "max_prompt_length")
    sizes += ("negative_prompt", "motion_score", "batch_size_per_gpu", "target_samples")
    for name in (*sizes, "student_steps", "image_to_video"):
        del values[f"distill.{name}"]
    values["distill.pool_steps"] /= teacher_steps
    for key in values:
        if key.endswith(("target_steps", "pairing_steps", "max_train_steps", ".warmup_steps")):
            values[key] = round(values[key] * batch / pool, 1)
        elif key.endswith(("_lr", ".lr", ".lr_max")):
            values[key] = round(values[key] / rate, 3)
    groups = ("distill.", "optimizer_", "lr_scheduler.", "training.max_train", "training.ema")
    return {key: value for key, value in values.items() if key.startswith(groups)}


@pytest.mark.parametrize(
    "config", ["video_demo_i2v", *(f"ursa_1.7b_video_{steps}step" for steps in (1, 2, 4))]
)
def test_the_demo_has_the_method_of_the_real_configs(config):
    assert method_of(config) == method_of("video_demo")


def test_the_demo_ends_with_a_table_and_a_picture(tmp_path):
    output, scores = demo(tmp_path, *SHORT)
    assert set(scores["flicker"]) == {"teacher_1_step", "teacher_many_steps", "student_1_step"}
    assert f"{scores['flicker']['student_1_step']:.3f}" in output
    assert scores["held_out"]
    assert Image.open(tmp_path / output.split("Picture: ")[1].strip()).n_frames == 2


def test_the_data_command_makes_sliding_pictures_for_the_shipped_teacher(tmp_path, command):
    """Bright squares at random places stand in for the photographs."""
    random, pictures = np.random.default_rng(0), np.zeros((40, 28, 28), np.uint8)
    for picture, (top, left) in zip(pictures, 4 * random.integers(1, 4, (40, 2)), strict=True):
        picture[top : top + 12, left : left + 12] = 230
    files = {"images-idx3": (16, pictures), "labels-idx1": (8, np.arange(40, dtype=np.uint8) % 10)}
    typed = ["data", "garments", tmp_path, "--output", tmp_path / "made"]
    assert "train-images-idx3-ubyte.gz is not a file of Fashion-MNIST" in command(*typed, status=2)
    for name, (header, values) in files.items():
        packed = gzip.compress(bytes(header) + values.tobytes())
        (tmp_path / f"train-{name}-ubyte.gz").write_bytes(packed)
    command(*typed)

    model, shipped = (
        URSACheckpoint(folder, torch.device("cpu"))
        for folder in (tmp_path / "made/model", DEMO / "garment_teacher")
    )
    assert model.config == shipped.config
    torch.testing.assert_close(model.path.vectors, shipped.path.vectors)
    decoder, moves = model.decoder.load(model.device), []
    for number, row in enumerate(pq.read_table(tmp_path / "made/garments.parquet").to_pylist()):
        first, second = decoder.clip(torch.tensor(row["codes"]).view(row["shape"]))[..., 0]
        assert np.abs(first - pictures[number % 40].astype(int)).max() < 5
        moves += [move for move in (-4, 4) if (np.roll(first, move, 1) == second).all()]
    assert len(moves) == 6 * 40
    assert abs(np.mean(moves)) < 1


@pytest.mark.learning
@pytest.mark.parametrize("lora", [0, 16])
def test_a_video_student_learns_through_a_target(lora, tmp_path):
    sizes = "target_samples: 96, target_steps: 40, pairing_steps: 40, teacher_steps: 8"
    # Adapters need three times the rates, as in the benchmark.
    rates = ["distill.target_lr=4.5e-3", "distill.pairing_lr=3e-3"]
    rates += ["optimizer_student.params.lr=7.5e-4", "optimizer_aux.params.lr=3e-3"]
    _, scores = demo(
        tmp_path,
        "training.max_train_steps=100",
        f"distill={{lora_rank: {lora}, {sizes}}}",
        "evaluation={every: 100, max_prompts: 48, samples_per_prompt: 2}",
        *(rates if lora else []),
    )
    lines = (tmp_path / "experiments/video_demo/metrics-at-start.jsonl").read_text().splitlines()
    untrained, distance = json.loads(lines[0])["eval/distance"], scores["distance"]
    assert distance["student_1_step"] < 0.6 * min(untrained, distance["teacher_1_step"])
