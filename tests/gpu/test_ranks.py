"""Distillation under torchrun on GPUs, stopped and resumed, against one process on the CPU."""

import subprocess

import pytest
import torch

from tests.gpu.agreement import assert_agree
from tests.gpu.test_training import AS_USERS_RUN, BF16, BF16_TOLERANCE, FP32_TOLERANCE
from tests.training.ranks import torchrun
from tests.training.support import PROMPTS, arguments, run


@pytest.mark.parametrize(
    ("ranks", "changes", "tolerance"),
    [
        (1, BF16 | {"training.compile": True}, BF16_TOLERANCE),
        (1, AS_USERS_RUN | {"parallel.cpu_offload": True}, FP32_TOLERANCE),
        (2, AS_USERS_RUN, FP32_TOLERANCE),
        (2, BF16 | {"parallel.sharding": "replicated"}, BF16_TOLERANCE),
        (2, AS_USERS_RUN | {"distill.lora_rank": 4}, FP32_TOLERANCE),
    ],
    ids=["compiled", "offloaded", "sharded", "replicated", "lora"],
)
def test_ranks_agree(ranks, changes, tolerance, base, tmp_path):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPU{'s' * (ranks > 1)}")
    run(tmp_path / "cpu", {"distill.lora_rank": changes.get("distill.lora_rank", 0)}, base)
    changes = changes | {"distill.batch_size_per_gpu": 4 // ranks, "experiment.sample_every": 2}
    changes |= {"evaluation.prompts": PROMPTS, "evaluation.teacher_steps": 3}
    for steps in (2, 3):
        settings = arguments(tmp_path / "gpu", changes | {"training.max_train_steps": steps}, base)
        subprocess.run([*torchrun(ranks), *settings], check=True, timeout=300)
    assert_agree(tmp_path / "gpu", tmp_path / "cpu", tolerance)
