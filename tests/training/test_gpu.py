"""Training on real GPUs, against the same run on the CPU. `make gpu-check` runs these."""

import subprocess

import pytest
import torch

from tests.training.ranks import torchrun
from tests.training.support import PROMPTS, arguments, metrics

GPUS = torch.cuda.device_count()


@pytest.mark.parametrize(
    ("ranks", "changes", "tolerance"),
    [
        (1, {"training.loss_backend": "triton"}, 0.01),
        (1, {"training.mixed_precision": "bf16", "training.compile": True}, 0.1),
        (1, {"training.mixed_precision": "bf16", "parallel.cpu_offload": True}, 0.1),
        (2, {"training.loss_backend": "triton"}, 0.01),
        (2, {"training.mixed_precision": "bf16"}, 0.1),
        (2, {"training.mixed_precision": "bf16", "parallel.sharding": "replicated"}, 0.1),
        (2, {"training.mixed_precision": "fp16", "distill.lora_rank": 4}, 0.1),
    ],
    ids=str,
)
def test_gpus_agree_with_the_cpu(ranks, changes, tolerance, tmp_path, baseline):
    if ranks > GPUS:
        pytest.skip(f"needs {ranks} GPUs")
    changes = changes | {"training.device": "cuda", "distill.batch_size_per_gpu": 4 // ranks}
    changes |= {"training.activation_checkpointing": True, "experiment.sample_every": 2}
    changes |= {"evaluation.prompts": PROMPTS, "evaluation.teacher_steps": 3}
    for steps in (2, 3):  # The second start resumes.
        settings = arguments(tmp_path, changes | {"training.max_train_steps": steps})
        subprocess.run([*torchrun(ranks), *settings], check=True, timeout=300)
    first, *_, last = metrics(tmp_path)
    assert first["loss_aux"] == pytest.approx(metrics(baseline)[0]["loss_aux"], rel=tolerance)
    assert last["loss"] > 0
    assert (tmp_path / "checkpoints/final/student.pt").exists()
