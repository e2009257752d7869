"""Kills, signals, full disks and bad gradients, on real processes."""

import errno
import importlib
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import time
from functools import partial

import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter

import tokenstream
from tests.gpu import recipes
from tests.training.ranks import Ranks, torchrun
from tests.training.support import (
    arguments,
    assert_identical,
    assert_same_training,
    metrics,
    repeatable_metrics,
    run,
    student,
)
from trainer.engine.learner import Learner
from trainer.engine.validation import ValidationSchedule
from trainer.errors import UserError
from trainer.io.weights import StoredWeights
from trainer.recipes.dpo.data import PairReader
from trainer.recipes.text_diffusion.records import TrainingStream
from trainer.recipes.tts.data import Window
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.distill.recipe import Distill
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.folder import saved_steps

PAIR = {"distill.batch_size_per_gpu": 2}
ENDLESS = PAIR | {"training.max_train_steps": 100_000, "experiment.save_every": 0}


def steps_saved(folder):
    return list(saved_steps(folder / "checkpoints"))


def slow_disk():
    """Widens the moments at which a checkpoint is half written."""
    fsync = os.fsync
    os.fsync = lambda descriptor: (time.sleep(0.01), fsync(descriptor))


@pytest.mark.slow
def test_twenty_kills_lose_nothing(tmp_path):
    changes = PAIR | {
        "training.max_train_steps": 24,
        "experiment.save_every": 1,
        "experiment.keep_last": 1,
    }
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    Ranks(arguments(whole, changes), 2).succeed()
    moments, mid_save = random.Random(0), 0
    for kill in range(20):
        newest = max(steps_saved(killed), default=0)
        ranks = Ranks(arguments(killed, changes), 2, slow_disk)
        draft = killed / f"checkpoints/.step-{newest + 1 + kill % 2:06d}.partial"
        ranks.wait_until(lambda: " left " in ranks.output)  # noqa: B023
        if kill % 4 < 2:
            ranks.wait_until(draft.exists)
        else:
            time.sleep(moments.uniform(0, 0.1))
        time.sleep(moments.uniform(0, 0.02))
        ranks.kill()
        mid_save += any(killed.glob("checkpoints/.*.partial"))
        assert max(steps_saved(killed), default=0) >= newest
        assert "damaged" not in ranks.output
    Ranks(arguments(killed, changes), 2).succeed()
    assert mid_save
    assert repeatable_metrics(killed) == repeatable_metrics(whole)
    assert_identical(student(killed), student(whole))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_stops_all(number, tmp_path):
    ranks = Ranks(arguments(tmp_path, ENDLESS), 2)
    ranks.wait_for_step(tmp_path, 1)
    os.kill(ranks.processes[1].pid, number)
    assert "Stopped by" in ranks.succeed()
    assert steps_saved(tmp_path) == [metrics(tmp_path)[-1]["step"]]
    assert not (tmp_path / "finished").exists()


@pytest.mark.slow
def test_torchrun_passes_sigterm_on(tmp_path):
    command = [*torchrun(2), "training.device=cpu"]
    with subprocess.Popen([*command, *arguments(tmp_path, ENDLESS)], stdout=subprocess.PIPE) as job:
        next(line for line in job.stdout if b" left " in line)
        job.terminate()
        assert b"Stopped by SIGTERM" in job.stdout.read()
    assert steps_saved(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def test_the_time_limit_saves_and_stops_all(tmp_path):
    changes = ENDLESS | {"experiment.time_limit_minutes": 0.001}
    assert "experiment.time_limit_minutes" in Ranks(arguments(tmp_path, changes), 2).succeed()
    assert steps_saved(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def test_a_dead_rank_ends_the_others(tmp_path):
    ranks = Ranks(arguments(tmp_path, ENDLESS | {"experiment.save_every": 1}), 2)
    ranks.wait_for_step(tmp_path, 3)
    ranks.processes[1].kill()
    assert ranks.wait() == [2, -signal.SIGKILL], ranks.output
    assert "lost contact with another rank" in ranks.output
    goal = steps_saved(tmp_path)[-1] + 1
    assert run(tmp_path, {"training.max_train_steps": goal}).checkpoint.step == goal


def test_two_runs_cannot_share_a_folder(tmp_path):
    first = Ranks(arguments(tmp_path, ENDLESS))
    first.wait_for_step(tmp_path, 1)
    try:
        assert (
            f"process {first.processes[0].pid}" in Ranks(arguments(tmp_path, ENDLESS), 2).refuse()
        )
        assert first.processes[0].is_alive()
    finally:
        first.kill()


def full_disk_on_the_second_rank():
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_a_full_disk_stops_the_run_and_keeps_the_last_checkpoint(tmp_path, baseline):
    folder = shutil.copytree(baseline, tmp_path / "run")
    changes = ENDLESS | {"experiment.save_every": 4, "experiment.keep_last": 1}
    output = Ranks(arguments(folder, changes), 2, full_disk_on_the_second_rank).refuse()
    assert "Step 4 was not saved" in output
    assert "rank-00001.safetensors cannot be written" in output
    assert steps_saved(folder) == [1, 2, 3]
    assert not any(folder.glob("checkpoints/.*"))
    assert run(folder, {"training.max_train_steps": 4}).checkpoint.step == 4


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_failing_tensorboard_does_not_cost_the_result(tmp_path, monkeypatch, said):
    def full_at_a_loss(self, record):
        if b"loss" in record:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RecordWriter, "write", full_at_a_loss)
    run(tmp_path, {"experiment.tensorboard": True})
    assert "No space left" in said()
    assert (tmp_path / "finished").exists()


def fail_on_the_second_rank(owner, name, call, error):
    """After the call has done its work, so that a stream has moved on."""
    owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    method, calls = getattr(owner, name), itertools.count(1)

    def failing(*given):
        result = method(*given)
        if next(calls) == call and os.environ["RANK"] == "1":
            raise error
        return result

    setattr(owner, name, failing)


@pytest.mark.parametrize(
    ("error", "statuses"),
    [(tokenstream.FileError("the mount is gone"), [2, 2]), (KeyError("the mount is gone"), [2, 1])],
    ids=["foreseen", "unforeseen"],
)
def test_a_data_error_on_one_rank_saves_the_steps_before_it(error, statuses, tmp_path, baseline):
    failing = partial(fail_on_the_second_rank, Distill, "next_batch", 3, error)
    ranks = Ranks(arguments(tmp_path, ENDLESS), 2, failing)
    assert ranks.wait() == statuses, ranks.output
    assert ranks.output.count("the mount is gone") == 2
    assert "saved up to step 2" in ranks.output
    assert steps_saved(tmp_path) == [2]
    run(tmp_path)
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize(
    ("recipe", "reader", "name", "call"),
    [
        (recipes.denoise, Denoise, "next_batch", 2),
        (recipes.dpo, PairReader, "read", 6),  # Two for previews, then two updates per step.
        (recipes.tts, Window, "load", 3),
        (recipes.science_lm, "trainer.recipes.science_lm.data", "collate", 3),
        (recipes.text_diffusion, TrainingStream, "__next__", 2),
    ],
)
def test_every_recipe_resumes_exactly_after_such_an_error(recipe, reader, name, call, tmp_path):
    base = recipe(tmp_path) | {"experiment.log_every": 1, "training.device": "cpu"}
    whole, parts = (arguments(tmp_path / folder, None, base) for folder in ("whole", "parts"))
    failing = partial(fail_on_the_second_rank, reader, name, call, UserError("the mount is gone"))
    assert "saved up to step 1" in Ranks(parts, 2, failing).refuse()
    for ranks in (Ranks(parts, 2), Ranks(whole, 2)):
        ranks.succeed()
    assert repeatable_metrics(tmp_path / "parts") == repeatable_metrics(tmp_path / "whole")


def test_an_error_in_validation_saves_its_step(tmp_path, baseline, monkeypatch):
    def unreadable(self, step):
        raise tokenstream.DataError("a bad held-out row")

    with monkeypatch.context() as patch, pytest.raises(tokenstream.DataError):
        patch.setattr(Distill, "validate", unreadable)
        patch.setattr(ValidationSchedule, "is_due_after", lambda _, step, total: step == 2)
        run(tmp_path)
    assert steps_saved(tmp_path) == [2]
    run(tmp_path)
    assert_identical(student(tmp_path), student(baseline))


def test_a_bad_weight_in_one_ranks_rows_ends_all(tmp_path):
    failing = partial(fail_on_the_second_rank, StoredWeights, "read", 1, UserError("a bad weight"))
    output = Ranks(arguments(tmp_path, PAIR), 2, partial(once_placing, failing)).refuse()
    assert output.count("error: a bad weight") == 2


def once_placing(action):
    build = Distill.build
    Distill.build = lambda *given: (action(), build(*given))


def spoil_the_second_step_on_the_second_rank():
    step = Learner.step

    def spoiled(self, completed):
        if (self._spec.name, completed, os.environ["RANK"]) == ("student", 1, "1"):
            self._parameters[-1].grad.to_local()[0, 0] = torch.inf
        step(self, completed)

    Learner.step = spoiled


def test_a_bad_gradient_on_one_rank_skips_the_update_on_all(tmp_path):
    changes = PAIR | {"training.max_train_steps": 2, "experiment.save_every": 1}
    ranks = Ranks(arguments(tmp_path, changes), 2, spoil_the_second_step_on_the_second_rank)
    assert "Step 2: the student's gradient is not finite" in ranks.succeed()
    before = Checkpoint.open(tmp_path / "checkpoints/step-000001").within("student/weights")
    assert_identical(student(tmp_path), {name: before.read(name) for name in before.names()})
    last = metrics(tmp_path)[-1]
    assert (last["student_grad_norm"], last["student_skipped"], last["aux_skipped"]) == (None, 1, 0)


def test_a_run_of_bad_gradients_stops(tmp_path):
    changes = {"distill.lambda_kd": 1e39, "distill.kd_min_t": 0, "training.max_train_steps": 9}
    with pytest.raises(UserError, match=r"not finite in 4 updates in a row .* step 4"):
        run(tmp_path, changes | {"training.max_skipped_updates": 4})


def test_fp16_has_no_result_until_its_loss_scale_lets_gradients_fit(tmp_path, said):
    changes = {"training.mixed_precision": "fp16", "distill.lambda_pg": 300}
    changes |= {"training.max_skipped_updates": 1}
    for _ in ("trains", "has no steps left"):
        with pytest.raises(UserError, match="Nothing was learnt: the student's gradient"):
            run(tmp_path, changes | {"training.max_train_steps": 1})
    assert "Finished" not in said()
    assert not (tmp_path / "finished").exists() and not (tmp_path / "checkpoints/final").exists()

    run(tmp_path, changes | {"training.max_train_steps": 12})
    first, *_, last = metrics(tmp_path)
    assert first["student_grad_norm"] is None
    assert last["student_grad_norm"] > 0
    assert last["student_loss_scale"] == 2 ** (16 - last["student_skipped"])


def test_an_optimiser_that_would_not_skip_is_refused(tmp_path, monkeypatch):
    step = torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda o: (delattr(o, "found_inf"), step(o))[1])
    with pytest.raises(RuntimeError, match=r"Set training\.fused_optimizer=false"):
        run(tmp_path)
