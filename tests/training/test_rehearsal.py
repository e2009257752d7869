"""A long run first tries all its stages, and nothing is left of that."""

import shutil
import threading
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

from tests.training.ranks import Ranks
from tests.training.support import (
    arguments,
    assert_identical,
    repeatable_metrics,
    run,
    student,
)
from tests.training.test_target import STAGED, pool
from trainer.compute.world import World
from trainer.engine import budget, rehearsal
from trainer.engine.stop import StopVote
from trainer.models.ursa.decoders.blocks import Decoder
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.distill.pairing import Pairing
from trainer.recipes.ursa.distill.update import Distiller

WHOLE = STAGED | {
    "distill.pairing_steps": 1,
    "evaluation.holdout": 2,
    "evaluation.every": 2,
    "experiment.sample_every": 3,
}
REHEARSED = WHOLE | {"distill.rehearse": True}


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def slow_machine(monkeypatch):
    monkeypatch.setattr(budget, "peak_flops", lambda *_: 1.0)


def test_it_changes_no_result_and_leaves_no_file(tmp_path, monkeypatch, said):
    for name, changes in (("plain", WHOLE), ("rehearsed", REHEARSED)):
        assert "Rehears" not in said()
        monkeypatch.setenv("TOKENSTREAM_CACHE", str(tmp_path / name / "cache"))
        run(tmp_path / name / "run", changes)
    assert "The rehearsal passed." in said()
    assert said().count("Stage 1 of 3") == 2
    plain, rehearsed = tmp_path / "plain/run", tmp_path / "rehearsed/run"
    assert pool(rehearsed) == pool(plain)
    assert repeatable_metrics(rehearsed) == repeatable_metrics(plain)
    assert_identical(student(rehearsed), student(plain))
    # The cache keeps a digest, of a few bytes, of the rehearsal's target.
    left, usual = (
        [path for path in files(folder.parent) if "scans" not in path.parts]
        for folder in (rehearsed, plain)
    )
    assert len(left) == len(usual)


def test_a_long_run_is_rehearsed_once(slow_machine, tmp_path, monkeypatch, said):
    with monkeypatch.context() as patch:
        has_begun = (tmp_path / "pool.parts").exists
        patch.setattr(StopVote, "reason", lambda *_, **__: "SIGTERM" if has_begun() else None)
        assert run(tmp_path, WHOLE) is None
    assert run(tmp_path, WHOLE)
    assert said().count("Rehearsing") == 1


@pytest.mark.parametrize("changes", [{}, WHOLE | {"distill.rehearse": False}])
def test_not_without_an_early_stage_or_against_the_setting(changes, slow_machine, tmp_path, said):
    run(tmp_path, changes)
    assert "Rehearsing" not in said()


OUT_OF_MEMORY = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has")
NO_COMPILER = BackendCompilerFailed(print, FileNotFoundError("Python.h"), None)
Usage = namedtuple("Usage", "free")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "cause", "remedy"),
    [
        (Denoise, "update", failing(OUT_OF_MEMORY), "allocate 2 GiB", "memory_budget_gib"),
        (Pairing, "learn", failing(NO_COMPILER), "Python.h", "training.compile=false"),
        (Distiller, "_bridge", failing(OUT_OF_MEMORY), "allocate 2 GiB", "memory_budget_gib"),
        (Decoder, "clip", failing(OUT_OF_MEMORY), "preview failed: CUDA", "sample_every=0"),
        (shutil, "disk_usage", lambda _: Usage(10**5), "has 0.0 GB free", "checkpoint_dir"),
    ],
    ids=["fit", "pairing", "bridge", "decoder", "disk"],
)
def test_a_later_fault_shows_before_the_pool(
    owner, name, fault, cause, remedy, tmp_path, monkeypatch, command
):
    monkeypatch.setattr(owner, name, fault)
    output = command(*arguments(tmp_path, REHEARSED), status=2)
    for fact in ("The rehearsal failed", cause, remedy):
        assert fact in output
    assert ("  Stage 2 of 3" in output) == (owner is not shutil)
    assert files(tmp_path) == {Path(".lock")}


def test_a_mistaken_reuse_is_refused_before_it(tmp_path, command):
    command(*arguments(tmp_path / "first", WHOLE))
    other = {"distill.reuse": tmp_path / "first", "distill.teacher_steps": 9}
    output = command(*arguments(tmp_path / "second", REHEARSED | other), status=2)
    assert "drawn with other settings" in output
    assert "Rehearsing" not in output


def test_fp16_has_time_to_find_its_scale(tmp_path, monkeypatch, said):
    monkeypatch.setattr("trainer.recipes.ursa.distill.update.Distiller._fit_aux", overflowing())
    changes = {"distill.rehearse": True, "training.mixed_precision": "fp16"}
    run(tmp_path, changes | {"training.max_train_steps": 6, "distill.fake_rounds": 1})
    assert "The rehearsal passed." in said()


def overflowing():
    fit = Distiller._fit_aux

    def until_the_scale_is_low(distiller, *given):
        fit(distiller, *given)
        learner = distiller._aux_learner
        if learner._health.loss_scale > 2**12:
            learner._parameters[0].grad.fill_(torch.inf)

    return until_the_scale_is_low


def test_a_killed_rehearsal_is_cleared_and_done_again(tmp_path, said):
    (tmp_path / ".rehearsal.partial/checkpoints").mkdir(parents=True)
    (tmp_path / ".rehearsal.partial/config.yaml").write_text("cut short")
    run(tmp_path, {"distill.rehearse": True})
    assert "The rehearsal passed." in said()
    assert not (tmp_path / ".rehearsal.partial").exists()


def hang_in_large_collectives():
    reduce, rehearsal._COLLECTIVE_SECONDS = World.sum, 0.5
    World.sum = lambda world, x: threading.Event().wait() if x.numel() > 99 else reduce(world, x)


def test_ranks_rehearse_together_and_a_hang_is_named(tmp_path):
    given = arguments(tmp_path, REHEARSED | {"distill.batch_size_per_gpu": 2})
    output = Ranks(given, 2, hang_in_large_collectives).refuse()
    assert "no answer in 0.5 seconds" in output
    assert "NCCL_P2P_DISABLE" in output
    assert "The rehearsal passed." in Ranks(given, 2).succeed()
