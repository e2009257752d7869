"""Several real ranks against one process at the same global batch."""

import importlib.util
import subprocess
import sys

import pytest
import torch

from tests.training.ranks import Ranks, free_port
from tests.training.support import (
    ROOT,
    arguments,
    assert_identical,
    assert_same_training,
    load,
    metrics,
    run,
    student,
)
from trainer.compute.draws import Draws
from trainer.io.weights import StoredWeights
from trainer.models.ursa.path import MetricPath
from trainer.recipes.ursa.distill.noise_levels import NoiseLevels


def split(ranks, accumulation=1):
    return {
        "distill.batch_size_per_gpu": 4 // ranks // accumulation,
        "training.gradient_accumulation_steps": accumulation,
    }


def refuse_whole_matrices():
    read = StoredWeights.read

    def at_most_half(self, name, *rows, **options):
        weight = read(self, name, *rows, **options)
        assert len(weight) <= max(8, -(-self.shapes[name][0] // 2)), name
        return weight

    StoredWeights.read = at_most_half


def test_each_rank_reads_only_its_own_rows_and_accumulates_alike(tmp_path, baseline):
    changes = split(2, 2) | {"training.activation_checkpointing": True}
    assert "Finished" in Ranks(arguments(tmp_path, changes), 2, refuse_whole_matrices).succeed()
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize(
    ("size", "changes"),
    [
        (2, split(2) | {"parallel.sharding": "replicated"}),
        (2, split(2) | {"parallel.sharding": "zero2", "experiment.sample_every": 1}),
        (2, split(2) | {"parallel.cpu_offload": True}),
        (1, {"parallel.cpu_offload": True}),
        (4, split(4) | {"parallel.sharding": "hybrid", "parallel.shard_size": 2}),
    ],
    ids=str,
)
def test_ranks_match_one_process(size, changes, tmp_path, baseline):
    Ranks(arguments(tmp_path, changes), size).succeed()
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize("sharding", ["zero2", "zero3"])
def test_lora_on_ranks_matches_one_process(sharding, tmp_path):
    # Rank 3 leaves the fourth rank no rows of an adapter.
    lora = {"distill.lora_rank": 3, "training.activation_checkpointing": True}
    size = 2 if sharding == "zero2" else 4
    ranks = Ranks(
        arguments(tmp_path / "many", lora | split(size) | {"parallel.sharding": sharding}), size
    )
    run(tmp_path / "one", lora)
    ranks.succeed()
    assert_same_training(tmp_path / "many", tmp_path / "one")


def test_sgd_on_ranks_matches_one_process(tmp_path):
    sgd = {"optimizer_student.target": "torch.optim.SGD"}
    sgd |= {"optimizer_student.params": "{betas: null, eps: null, momentum: 0.9}"}
    ranks = Ranks(arguments(tmp_path / "two", sgd | split(2)), 2)
    run(tmp_path / "one", sgd)
    ranks.succeed()
    assert_same_training(tmp_path / "two", tmp_path / "one")


def test_ranks_on_opposite_sides_of_kd_min_t(tmp_path):
    changes = {
        "training.max_train_steps": 11,
        "distill.kd_min_t": 0.6,
        "distill.teacher_cfg_prob": 0.5,
    }
    dimo = load(tmp_path, changes)[1].distill
    path = MetricPath.load(ROOT / "tests/data/ursa/checkpoint/scheduler", torch.device("cpu"))
    sides = {
        tuple(NoiseLevels.draw(dimo, path, Draws(42, k, range(2))).anchored) for k in range(11)
    }
    assert {(True, False), (False, True), (False, False)} <= sides

    ranks = Ranks(arguments(tmp_path / "two", changes | {"distill.batch_size_per_gpu": 1}), 2)
    run(tmp_path / "one", changes | {"distill.batch_size_per_gpu": 2})
    ranks.succeed()
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert len({line["backbone_passes"] for line in metrics(tmp_path / "two")}) > 1


@pytest.mark.parametrize(
    ("precision", "size", "changes"),
    [("bf16", 1, {}), ("bf16", 2, {}), ("bf16", 2, {"distill.lora_rank": 4}), ("fp16", 2, {})],
)
def test_half_precision_keeps_fp32_weights(precision, size, changes, tmp_path, baseline):
    changes = changes | {"training.max_train_steps": 2, "training.activation_checkpointing": True}
    half = changes | split(size) | {"training.mixed_precision": precision}
    Ranks(arguments(tmp_path, half), size).succeed()
    got, wanted = metrics(tmp_path)[0], metrics(baseline)[0]
    assert got["loss_aux"] == pytest.approx(wanted["loss_aux"], rel=0.1)
    assert got["loss_aux"] != pytest.approx(wanted["loss_aux"], rel=1e-6)
    assert ("student_loss_scale" in got) == (precision == "fp16")
    weight = student(tmp_path)["model.layers.0.mlp.up_proj.weight"]
    assert weight.dtype == torch.float32
    assert not torch.equal(weight, weight.half().float())


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
@pytest.mark.slow
def test_the_triton_back_end_agrees(tmp_path, baseline, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    command = [
        sys.executable,
        "-m",
        "trainer",
        *arguments(tmp_path, {"training.loss_backend": "triton"}),
    ]
    subprocess.run([*command, "training.device=cpu"], check=True, timeout=300)
    assert_same_training(tmp_path, baseline)
    with pytest.raises(AssertionError):
        assert_identical(student(tmp_path), student(baseline))


@pytest.mark.slow
def test_torchrun_on_two_nodes(tmp_path, baseline):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    settings = arguments(tmp_path, split(2) | {"training.device": "cpu"})
    nodes = [
        subprocess.Popen([*launcher, f"--node-rank={node}", "-m", "trainer", *settings])
        for node in range(2)
    ]
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert_same_training(tmp_path, baseline)


@pytest.mark.slow
def test_accelerate_launch_with_the_shipped_config(tmp_path, baseline):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launcher += [f"--config_file={ROOT / 'configs/launch/accelerate.yaml'}"]
    launcher += [f"--main_process_port={free_port()}", "-m", "trainer"]
    settings = arguments(tmp_path, split(2) | {"training.device": "cpu"})
    done = subprocess.run([*launcher, *settings], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "on 2 × cpu" in done.stdout
    assert_same_training(tmp_path, baseline)
