"""Two sharded ranks, each with the second device, against one process on the CPU."""

import torch

from tests.second_device import device
from tests.second_device.test_recipes import distill_through_a_target
from tests.training.ranks import Ranks
from tests.training.support import arguments, run, student


def test_sharded_ranks_resume_evaluate_and_train_the_cpus_student(tmp_path):
    base = distill_through_a_target(tmp_path) | {"training.max_train_steps": 2}
    base |= {"optimizer_student.params.lr": 0.01, "distill.pairing_lr": 0.01}
    run(tmp_path / "cpu", {"evaluation.every": 0}, base)
    sharded = {"parallel.sharding": "zero3", "distill.batch_size_per_gpu": 2}
    for steps in (1, 2):
        changes = sharded | {"training.max_train_steps": steps, "experiment.sample_every": 2}
        output = Ranks(arguments(tmp_path / "run", changes, base), 2, device.install).succeed()
    assert f"on 2 × {device.NAME}" in output
    assert list(tmp_path.glob("run/samples/step-*"))
    torch.testing.assert_close(
        student(tmp_path / "run"), student(tmp_path / "cpu"), rtol=0, atol=2e-5
    )
