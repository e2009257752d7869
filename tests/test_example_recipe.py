"""The example recipe, which lives outside the package, gets all that the engine offers."""

import ast
import json
import math
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.training.ranks import Ranks
from tests.training.support import PROMPTS, ROOT, TEACHER, arguments, assert_identical, metrics
from trainer import api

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
    os.chdir(Path(os.environ["EXAMPLE_SITE"]).parent)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Declares the example's entry points as pip would; .ci/check-install has pip do it."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    record = tmp_path / "site/example-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {project['name']}\n")
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.setenv("EXAMPLE_SITE", str(record.parent))
    monkeypatch.setenv("TOKENSTREAM_CACHE", str(tmp_path / "cache"))
    return lambda name, changes=None, ranks=1: Ranks(
        arguments(tmp_path / name, changes, SMALL), ranks, find_the_installed_example
    )


def command(*words):
    return Ranks(words, 1, find_the_installed_example)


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
    whole, resumed, sharded = (
        api.Checkpoint.open(tmp_path / name / "checkpoints/step-000012")
        .read("recipe/seen")
        .tolist()
        for name in ("whole", "resumed", "sharded")
    )
    assert whole == resumed == sharded and whole[1] == 12 * 4


def test_it_makes_its_data_plans_and_samples(train, tmp_path):
    own = {"next_byte.data": "data/captions.txt", "training.max_train_steps": 60}
    own |= {"lr_scheduler.params.max_steps": 60}
    assert "`python -m trainer data captions`" in train("run", own).refuse()
    command("data", "captions").succeed()
    assert "It fits" in command("plan", f"config={SMALL['config']}").succeed()
    train("run", own).succeed()
    command("sample", "run", "--prompt=a red ki").succeed()
    assert json.loads((tmp_path / "samples/0000.json").read_text())["text"].startswith("te")


def test_its_export_opens_without_the_run(train, tmp_path):
    train("run").succeed()
    command("export", "run", "--output=exported").succeed()
    for model in (["run"], ["exported"], ["exported", "length=3"]):
        command("sample", *model, "--prompt=a").succeed()
    of_run, of_export, short = (
        json.loads(path.read_text())["text"] for path in sorted(tmp_path.glob("samples/*.json"))
    )
    assert of_run == of_export and short == of_run[:2] != of_run
    assert "--steps does not apply" in command("sample", "run", "--prompt=a", "--steps=2").refuse()


def test_an_entry_point_that_names_a_class_is_refused(train, tmp_path):
    points = tmp_path / "site/example-0.dist-info/entry_points.txt"
    points.write_text("[trainer.recipes]\nnext_byte = next_byte.recipe:NextByte\n")
    assert "must name a module that has RECIPE" in train("run").refuse()


def test_a_family_that_does_not_load_is_named(train, tmp_path):
    points = tmp_path / "site/example-0.dist-info/entry_points.txt"
    points.write_text("[trainer.models]\ngone = gone.family:Model\n")
    assert "gone.family:Model" in command("sample", TEACHER, "--prompt=a").refuse()


def test_its_help_needs_no_torch(train):
    paths = os.pathsep.join([os.environ["EXAMPLE_SITE"], str(EXAMPLE), *sys.path])
    line = [sys.executable, "-X", "importtime", "-m", "trainer", f"config={SMALL['config']}", "-h"]
    environment = {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(line, capture_output=True, text=True, check=True, env=environment)
    assert "next_byte.width † = 64\n    Of the network." in done.stdout
    assert " torch\n" not in done.stderr


def test_its_settings_are_checked(train):
    assert "Did you mean next_byte.width?" in train("run", {"next_byte.widht": 8}).refuse()


def test_it_needs_only_the_public_names():
    for path in EXAMPLE.glob("next_byte/*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        lines = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
        assert [line for line in lines if "trainer" in line] == ["from trainer import api"]
    assert all(getattr(api, name) for name in api.__all__)
