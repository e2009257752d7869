"""The example recipe, which lives outside the package, gets all that the engine offers."""

import ast
import math
import os
import sys
import tomllib

import pytest
import torch
from safetensors.torch import load_file

from tests.training.ranks import Ranks
from tests.training.support import PROMPTS, ROOT, arguments, assert_identical, metrics

EXAMPLE = ROOT / "examples/next_byte"
SMALL = {
    "config": EXAMPLE / "config.yaml",
    "next_byte.data": PROMPTS,
    "next_byte.batch_size_per_gpu": 4,
    "training.max_train_steps": 12,
    "lr_scheduler.params.max_steps": 12,
    "optimizer.params.eps": 0.001,
    "optimizer.params.lr": 0.02,
    "experiment.log_every": 1,
    "experiment.tensorboard": False,
}


def find_the_installed_example():
    sys.path += [os.environ["EXAMPLE_SITE"], str(EXAMPLE)]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Declares the example's entry points as pip would; .ci/check-install has pip do it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    record = tmp_path / "site/example-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {project['name']}\n")
    [(group, points)] = project["entry-points"].items()
    lines = [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("EXAMPLE_SITE", str(record.parent))
    monkeypatch.setenv("TOKENSTREAM_CACHE", str(tmp_path / "cache"))
    return lambda name, changes=None, ranks=1: Ranks(
        arguments(tmp_path / name, changes, SMALL), ranks, find_the_installed_example
    )


def weights(folder):
    return load_file(folder / "checkpoints/final/model.safetensors")


def test_it_learns_resumes_and_shards(train, tmp_path):
    train("whole").succeed()
    losses = [line["loss"] for line in metrics(tmp_path / "whole")]
    assert losses[0] == pytest.approx(math.log(256), rel=0.02)
    assert losses[-1] < 0.7 * losses[0]

    train("resumed", {"training.max_train_steps": 5}).succeed()
    assert "Resuming from" in train("resumed").succeed()
    assert_identical(weights(tmp_path / "resumed"), weights(tmp_path / "whole"))

    train("sharded", {"next_byte.batch_size_per_gpu": 2}, ranks=2).succeed()
    torch.testing.assert_close(
        weights(tmp_path / "sharded"), weights(tmp_path / "whole"), rtol=0, atol=1e-4
    )


def test_its_settings_are_checked(train):
    assert "Did you mean next_byte.width?" in train("run", {"next_byte.widht": 8}).refuse()


def test_it_needs_only_the_public_names():
    tree = ast.parse((EXAMPLE / "next_byte.py").read_text())
    lines = [
        ast.unparse(node) for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert [line for line in lines if "trainer" in line] == ["from trainer import api"]
