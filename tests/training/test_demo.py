"""The demo, as a newcomer runs it."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image

from tests.training.support import ROOT


def demo(folder, *overrides):
    command = [sys.executable, "-m", "trainer", *overrides]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, cwd=folder, env=offline, text=True)
    return output, json.loads((folder / "experiments/demo/eval.json").read_text())


def test_the_teacher_is_small():
    files = [path for path in (ROOT / "python/trainer/demo/teacher").rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) < 2_000_000


def test_the_demo_ends_with_a_table_and_a_picture(tmp_path):
    output, scores = demo(tmp_path, "training.max_train_steps=2", "evaluation.teacher_steps=3")
    for name in ("frechet", "variance"):
        assert set(scores[name]) == {"teacher_1_step", "teacher_many_steps", "student_1_step"}
    assert f"{scores['frechet']['student_1_step']:.3f}" in output
    assert "teacher, 3 steps" in output
    assert Image.open(tmp_path / output.split("Picture: ")[1].strip()).width > 1000


@pytest.mark.learning
def test_the_student_closes_the_gap(tmp_path):
    _, scores = demo(tmp_path)
    frechet, variance = scores["frechet"], scores["variance"]
    gap = frechet["teacher_1_step"] - frechet["teacher_many_steps"]
    assert frechet["teacher_1_step"] - frechet["student_1_step"] >= 0.8 * gap > 0.1
    assert variance["student_1_step"] >= 0.8 * variance["teacher_many_steps"]


@pytest.mark.learning
def test_adapters_learn_too(tmp_path):
    lora = ["distill.lora_rank=8", "training.max_train_steps=200", "evaluation.teacher_steps=2"]
    rates = ["optimizer_student.params.lr=1e-3", "optimizer_aux.params.lr=5e-3"]
    frechet = demo(tmp_path, *lora, *rates)[1]["frechet"]
    assert frechet["student_1_step"] < 0.8 * frechet["teacher_1_step"]
