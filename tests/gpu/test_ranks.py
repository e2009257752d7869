"""Distillation on several GPUs, stopped and resumed, against one process on the CPU."""

import subprocess
import sys

import pytest
import torch

from tests.gpu.agreement import assert_agree
from tests.gpu.test_training import AS_USERS_RUN, BF16, BF16_TOLERANCE, DEVICE, FP32_TOLERANCE
from tests.training.support import PROMPTS, arguments, run


@pytest.mark.parametrize(
    ("ranks", "changes", "tolerance"),
    [
        (1, AS_USERS_RUN | {"parallel.cpu_offload": True}, FP32_TOLERANCE),
        (2, AS_USERS_RUN, FP32_TOLERANCE),
        (2, BF16 | {"parallel.sharding": "replicated"}, BF16_TOLERANCE),
        (2, AS_USERS_RUN | {"distill.lora_rank": 4}, FP32_TOLERANCE),
    ],
    ids=["offloaded", "sharded", "replicated", "lora"],
)
def test_ranks_agree(ranks, changes, tolerance, base, tmp_path):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPU{'s' * (ranks > 1)}")
    assert_ranks_agree(ranks, changes, tolerance, base, tmp_path)


@pytest.mark.slow
def test_compiled_and_sharded_together(base, tmp_path):
    """As the real configs run. One GPU goes through FSDP only with offload; a CPU is two ranks."""
    is_alone = torch.cuda.device_count() == 1
    changes = {"training.compile": True, "parallel.cpu_offload": is_alone, "distill.rehearse": True}
    precision, tolerance = (
        (AS_USERS_RUN, FP32_TOLERANCE) if DEVICE == "cpu" else (BF16, BF16_TOLERANCE)
    )
    assert_ranks_agree(1 if is_alone else 2, precision | changes, tolerance, base, tmp_path)


def assert_ranks_agree(ranks, changes, tolerance, base, tmp_path):
    run(tmp_path / "cpu", {"distill.lora_rank": changes.get("distill.lora_rank", 0)}, base)
    changes = changes | {"distill.batch_size_per_gpu": 4 // ranks, "experiment.sample_every": 2}
    changes |= {"evaluation.data": PROMPTS, "evaluation.teacher_steps": 3}
    for steps in (2, 3):
        settings = arguments(tmp_path / "gpu", changes | {"training.max_train_steps": steps}, base)
        trainer = [sys.executable, "-m", "trainer", f"--gpus={ranks}"]
        subprocess.run([*trainer, *settings], check=True, timeout=500)
    assert_agree(tmp_path / "gpu", tmp_path / "cpu", tolerance)
