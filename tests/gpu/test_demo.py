"""The README's demo on a GPU, in full. Without a GPU, a few steps of it are a rehearsal."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from tests.gpu.test_training import DEVICE

FEW_STEPS = """
    distill.batch_size_per_gpu=2 distill.teacher_steps=2 distill.target_samples=4
    distill.target_steps=2 distill.pairing_steps=1 training.max_train_steps=2
    evaluation.samples_per_prompt=2 evaluation.max_prompts=2 distill.pool_steps=3
"""


@pytest.mark.slow
def test_the_demo(tmp_path):
    # A bare machine has no TensorBoard.
    typed = ["config=video_demo", f"training.device={DEVICE}", "experiment.tensorboard=false"]
    typed += [f"experiment.output_dir={tmp_path}", *(FEW_STEPS.split() if DEVICE == "cpu" else [])]
    subprocess.run([sys.executable, "-m", "trainer", *typed], check=True)
    assert Image.open(tmp_path / "samples/comparison.gif").n_frames == 2
    if DEVICE != "cpu":
        assert json.loads((tmp_path / "eval.json").read_text())["equivalent_steps"]["steps"] > 3.5
