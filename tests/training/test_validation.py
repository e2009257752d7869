"""Scores against the teacher while a student trains."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.training.ranks import Ranks
from tests.training.support import (
    PROMPTS,
    TEACHER,
    arguments,
    assert_identical,
    metrics,
    run,
    student,
)
from trainer.engine.validation import ValidationSchedule
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring.comparison import Comparison
from trainer.models.ursa.scoring.evaluation import Evaluation
from trainer.recipes.ursa.distill.recipe import Distill
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.saved import Standing

WATCHED = {
    "evaluation.data": PROMPTS,
    "evaluation.every": 2,
    "evaluation.max_prompts": 3,
    "evaluation.samples_per_prompt": 3,
    "evaluation.teacher_steps": 3,
    "evaluation.batch_size": 2,
    "experiment.save_every": 1,
}


def scores(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    run(folder, WATCHED | {"experiment.tensorboard": True, "experiment.sample_every": "null"})
    return folder


def test_watching_changes_nothing_and_agrees_with_eval(watched, baseline):
    assert_identical(student(watched), student(baseline))
    assert ["eval/frechet" in line for line in metrics(watched)] == [False, True, True]
    last, final = metrics(watched)[-1], scores(watched / "eval.json")
    for name in ("frechet", "variance", "motion"):
        assert last[f"eval/{name}"] == pytest.approx(final[name]["student_1_step"])
        assert last[f"eval/teacher_{name}"] == pytest.approx(final[name]["teacher_many_steps"])


def test_the_gap_runs_from_the_teacher_at_one_step_to_many():
    many, one, ours = ({"frechet": x, "variance": x} for x in (1, 11, 3))
    comparison = Comparison(teacher=many, teacher_at_one_step=one, student=ours, student_steps=1)
    assert comparison.gap_closed == 0.8
    assert comparison.kept_in_words() == "300% of the teacher's variance"


def test_the_distance_ranks_the_steps_and_has_an_entry_for_each_set(watched):
    final, logged = scores(watched / "eval.json"), metrics(watched)[-1]
    for name in ("distance", "distance_error"):
        assert final[name].keys() == final["frechet"].keys()
        assert logged[f"eval/{name}"] == pytest.approx(final[name]["student_1_step"])
        assert final["ladder"][-1][name] == final[name]["teacher_many_steps"]
    lines = [scores(watched / "metrics-at-start.jsonl"), *metrics(watched)]
    lowest = min((line["eval/distance"], line["step"]) for line in lines if "eval/distance" in line)
    best = Standing.best_as_of(Checkpoint.open(watched / "checkpoints/step-000003"))
    assert (best.distance, best.step) == pytest.approx(lowest)


def test_motion_is_the_change_between_frames(watched):
    (path,) = watched.glob("evaluations/teacher-*/many_steps.safetensors")
    codebook = torch.load(TEACHER / "scheduler/scheduler_model.pth")["path.emb"].double().numpy()
    codebook /= np.linalg.norm(codebook, axis=1, keepdims=True).clip(1e-5)
    vectors = codebook[load_file(path)["codes"].numpy()]
    wanted = ((vectors[:, 1] - vectors[:, 0]) ** 2).sum(-1).mean()
    assert metrics(watched)[-1]["eval/teacher_motion"] == pytest.approx(wanted, rel=1e-4)


def test_tensorboard_has_scores_and_moving_samples_from_step_0(watched):
    board = EventAccumulator(str(watched / "tensorboard")).Reload()
    for events in (board.Scalars("eval/motion"), board.Images("eval/samples")):
        assert [event.step for event in events] == [0, 2, 3]
    assert Image.open(io.BytesIO(events[0].encoded_image_string)).n_frames == 2


def test_wandb_has_them_too(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    changes = {"experiment.wandb_project": "tests", "experiment.sample_every": "null"}
    Ranks(arguments(tmp_path, WATCHED | changes)).succeed()
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for name in ("loss_aux", "eval/motion"):
        assert str(metrics(tmp_path)[-1][name]).encode() in record.read_bytes()
    assert len(list(record.parent.glob("files/media/videos/eval/*.gif"))) == 3


def test_sharded_ranks_with_uneven_shares_score_alike(tmp_path, watched):
    Ranks(arguments(tmp_path, WATCHED | {"distill.batch_size_per_gpu": 2}), 2).succeed()
    for name in ("eval/frechet", "eval/variance", "eval/motion"):
        assert metrics(tmp_path)[-1][name] == pytest.approx(metrics(watched)[-1][name])


def test_the_teacher_is_drawn_once_and_each_step_has_its_own_file(
    tmp_path, watched, command, monkeypatch
):
    folder, steps, sample = shutil.copytree(watched, tmp_path / "run"), [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *a: steps.append(a[0].steps) or sample(*a))
    (folder / "evaluations/step-000003.json").unlink()  # As in a run that has only eval.json.
    for step in (1, 2):
        command("eval", folder, "--step", step)
    assert set(steps) == {1}
    assert [scores(path)["step"] for path in sorted(folder.glob("evaluations/*.json"))] == [1, 2, 3]
    assert scores(folder / "evaluations/step-000003.json") == scores(watched / "eval.json")
    assert scores(folder / "eval.json")["step"] == 2
    command("eval", folder, "evaluation.teacher_steps=4")
    assert set(steps) == {1, 2, 4}


def test_the_best_step_outlives_pruning_and_a_resume(tmp_path, command, monkeypatch, said):
    validate = Distill.validate

    def best_at_two(self, step):
        report = validate(self, step)
        return replace(
            report, standing=replace(report.standing, distance=abs(step - 2), error=None)
        )

    monkeypatch.setattr(Distill, "validate", best_at_two)
    changes = WATCHED | {
        "evaluation.every": 1,
        "experiment.keep_last": 1,
        "experiment.save_every": 0,
    }
    for steps in (3, 5):
        run(tmp_path, changes | {"training.max_train_steps": steps})
    kept = sorted(path.name for path in tmp_path.glob("checkpoints/step-*"))
    assert kept == ["step-000002", "step-000005"]
    assert "Step 2 scored best" in said()
    assert "export/step-000002" in command("export", tmp_path, "--best")


def test_only_frozen_video_gets_a_warning(tmp_path, monkeypatch, said):
    changes, draw = WATCHED | {"training.max_train_steps": 1}, Evaluation.draw_student
    run(tmp_path, changes)
    assert "nearly frozen" not in said()
    monkeypatch.setattr(Evaluation, "draw_student", lambda *a: draw(*a)[:, [0, 0]])
    run(tmp_path, changes)  # It has no steps left, and is only scored.
    assert "nearly frozen: they have 0%" in said()


def test_a_student_that_repeats_itself_gets_a_warning(tmp_path, monkeypatch, said):
    changes, draw = WATCHED | {"training.max_train_steps": 1}, Evaluation.draw_student
    run(tmp_path / "varied", changes)
    assert "may be collapsing" not in said()
    monkeypatch.setattr(Evaluation, "draw_student", lambda *a: draw(*a)[[0] * 9])
    run(tmp_path / "repeating", changes)
    assert said().count("may be collapsing. It has 0% of the teacher's variance") == 1


@pytest.mark.parametrize(("every", "steps"), [(0, 0), (1, 7), (3, 3), (4, 3), (9, 2)])
def test_plan_counts_the_validations_of_six_steps(every, steps):
    assert ValidationSchedule.throughout(every).count(6) == steps
