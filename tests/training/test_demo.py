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
def test_a_video_student_learns_through_a_target(tmp_path):
    (tmp_path / "two.txt").write_text("a red ring moving left\na blue cross moving down\n")
    sizes = "target_samples: 64, target_steps: 40, pairing_steps: 150, batch_size_per_gpu: 16"
    output, _ = demo(
        tmp_path,
        "config=video_demo",
        "experiment.name=demo",
        "training.max_train_steps=170",
        f"distill={{prompt_source: two.txt, {sizes}}}",
        "evaluation={data: null, max_prompts: 2}",
    )
    judged = json.loads((tmp_path / "experiments/demo/judged.json").read_text())
    frechet, variance, match = (judged[name] for name in ("frechet", "variance", "prompt_match"))
    assert frechet["student_1_step"] < 0.4 * frechet["teacher_1_step"]
    assert variance["student_1_step"] > 0.7 * variance["teacher_many_steps"]
    assert match["student_1_step"] > 0.75 > 0.5 > match["teacher_1_step"]
    assert Image.open(tmp_path / output.split("Picture: ")[1].strip()).n_frames == 3


@pytest.mark.learning
def test_adapters_learn_too(tmp_path):
    lora = ["distill.lora_rank=8", "training.max_train_steps=200", "evaluation.teacher_steps=2"]
    rates = ["optimizer_student.params.lr=1e-3", "optimizer_aux.params.lr=5e-3"]
    frechet = demo(tmp_path, *lora, *rates)[1]["frechet"]
    assert frechet["student_1_step"] < 0.8 * frechet["teacher_1_step"]
