"""A crash loses at most `experiment.save_every_minutes` of work."""

from types import SimpleNamespace

import pytest

from tests.training.support import assert_identical, run, student
from trainer.engine.stop import StopVote
from trainer.models.ursa.sampler import Sampler
from trainer.recipes.ursa.distill.recipe import Distill
from trainer.runs import checkpoints
from trainer.runs.folder import saved_steps

TEN_STEPS = {"training.max_train_steps": 10, "distill.batch_size_per_gpu": 1}


@pytest.fixture
def slow_steps(monkeypatch):
    """Each takes 11 minutes. The step in `crash_at` fails."""
    clock, update = SimpleNamespace(now=0, crash_at=None), Distill.update

    def slow(recipe, completed, batch):
        clock.now += 11 * 60
        if completed + 1 == clock.crash_at:
            raise ZeroDivisionError
        update(recipe, completed, batch)

    monkeypatch.setattr(Distill, "update", slow)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(
    ("changes", "at_the_crash", "at_the_end"),
    [
        ({}, [8], [10]),
        ({"experiment.save_every": 5, "experiment.keep_last": 0}, [5, 7], [5, 10]),
        ({"experiment.save_every": 3, "experiment.keep_last": 2}, [3, 6, 8], [9, 10]),
        ({"experiment.save_every_minutes": 60}, [5], [10]),
        ({"experiment.save_every_minutes": 0}, [], [10]),
        ({"experiment.save_every": 0}, [], [10]),
    ],
)
def test_interim_checkpoints_displace_no_others(
    changes, at_the_crash, at_the_end, slow_steps, tmp_path, monkeypatch
):
    save = checkpoints.CheckpointWriter.save
    monkeypatch.setattr(
        checkpoints.CheckpointWriter, "save", lambda w, *given: (save(w, *given), w.wait())
    )
    slow_steps.crash_at = 9
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, TEN_STEPS | changes)
    assert list(saved_steps(tmp_path / "checkpoints")) == at_the_crash
    slow_steps.crash_at = None
    run(tmp_path, TEN_STEPS | changes)
    assert list(saved_steps(tmp_path / "checkpoints")) == at_the_end
    if not changes:
        run(tmp_path / "whole", TEN_STEPS)
        assert_identical(student(tmp_path), student(tmp_path / "whole"))


def test_the_teachers_samples_for_evaluation_are_drawn_once(tmp_path, monkeypatch):
    changes = {"evaluation.holdout": 2, "evaluation.every": 3, "distill.teacher_steps": 3}
    drawn, sample = [], Sampler.sample

    def noted(sampler, prompt_ids, draws, given):
        drawn.extend(draws.samples if sampler.steps == 3 else [])
        return sample(sampler, prompt_ids, draws, given)

    monkeypatch.setattr(Sampler, "sample", noted)
    with monkeypatch.context() as patch:
        patch.setattr(StopVote, "reason", lambda *_, **__: "SIGTERM" if len(drawn) == 3 else None)
        assert run(tmp_path / "stopped", changes) is None
    run(tmp_path / "stopped", changes)
    assert drawn == [0, 1, 2, 3] * 2
    run(tmp_path / "whole", changes)
    assert (tmp_path / "stopped/eval.json").read_text() == (
        tmp_path / "whole/eval.json"
    ).read_text()
