"""A run stops when it gets clearly worse, and its best step is the one that leaves it."""

import dataclasses
import json
import shlex
import shutil

import pytest

from tests.training.ranks import Ranks
from tests.training.support import PROMPTS, TEACHER, arguments, assert_identical, metrics, run
from trainer.engine.validation import Report
from trainer.models.ursa import URSA
from trainer.pipeline import URSAPipeline
from trainer.recipes.ursa.distill.recipe import Distill
from trainer.runs.folder import kept_steps
from trainer.runs.saved import Standing

SCORED = {
    "evaluation.data": PROMPTS,
    "evaluation.every": 1,
    "evaluation.max_prompts": 2,
    "evaluation.teacher_steps": 2,
    "experiment.save_every": 0,
    "experiment.keep_last": 1,
    "training.max_train_steps": 6,
}
COLLAPSE = [0.5, 0.3, 0.2, 0.9, 0.9, 0.9, 0.9]
VALIDATE = Distill.validate


def scoring(distances):
    """A `validate` with these distances by step, each ± 0.05."""

    def validate(self, step):
        report = VALIDATE(self, step)
        standing = dataclasses.replace(report.standing, distance=distances[step], error=0.05)
        return dataclasses.replace(report, standing=standing)

    return validate


def collapse():
    Distill.validate = scoring(COLLAPSE)


@pytest.fixture
def train(tmp_path, command, monkeypatch):
    def call(distances, status, changes=None):
        monkeypatch.setattr(Distill, "validate", scoring(distances))
        return command(*arguments(tmp_path / "my run", SCORED | (changes or {})), status=status)

    return call


def way_back(said):
    [line] = (line for line in said.splitlines() if "python -m trainer" in line)
    return shlex.split(line)[3:]


def weights(folder):
    return dict(URSA.from_pretrained(folder).state_dict())


def test_two_worse_evaluations_stop_a_run_and_its_command_goes_back(
    train, tmp_path, command, monkeypatch
):
    said, folder = train(COLLAPSE, 3), tmp_path / "my run"
    assert list(kept_steps(folder / "checkpoints")) == [2, 4]
    assert "step 2" in (folder / "stopped").read_text() and not (folder / "finished").exists()
    assert way_back(train(COLLAPSE, 3)) == way_back(said) and metrics(folder)[-1]["step"] == 4

    rate = metrics(folder)[2]["student_lr"]
    monkeypatch.setattr(Distill, "validate", scoring([0.1] * 7))
    command(*way_back(said))
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4, 5, 6]
    assert metrics(folder)[2]["student_lr"] == pytest.approx(rate / 10)
    assert (folder / "finished").exists() and not (folder / "stopped").exists()


@pytest.mark.parametrize(
    ("distances", "changes"),
    [
        ([0.5, 0.2, 0.9, 0.2, 0.9, 0.2, 0.9], {}),
        ([0.5, 0.2, 0.39, 0.39, 0.39, 0.39, 0.39], {}),
        (COLLAPSE, {"evaluation.patience": 0}),
    ],
    ids=["not in a row", "within the error bars", "no patience set"],
)
def test_otherwise_it_goes_on(distances, changes, train):
    assert "Finished" in train(distances, 0, changes)


def test_the_count_survives_a_resume(train):
    train(COLLAPSE, 0, {"training.max_train_steps": 3})
    assert "stopped at step 4" in train(COLLAPSE, 3)


def test_ranks_stop_together(tmp_path):
    ranks = Ranks(arguments(tmp_path, SCORED | {"distill.batch_size_per_gpu": 2}), 2, collapse)
    assert ranks.wait() == [3, 3] and "--gpus 2" in ranks.output


def test_the_commands_and_the_pipeline_take_the_best_step(train, tmp_path, command):
    train(COLLAPSE, 3)
    folder = tmp_path / "my run"
    assert "Step 2 scored best. For the newest, step 4, give --last" in command("export", folder)
    command("export", folder, "--last")
    best, last = (folder / f"export/step-00000{step}" for step in (2, 4))
    for name, model in {"run": [folder], "best": [best], "last": [last]}.items():
        command("sample", *model, "--prompt=a fox", "--format=png", "--output", tmp_path / name)
    drawn = {name: (tmp_path / name / "0000.png").read_bytes() for name in ("run", "best", "last")}
    assert drawn["run"] == drawn["best"] != drawn["last"]
    for export, choice in ((best, {}), (last, {"best": False})):
        ours, theirs = (
            URSAPipeline.from_pretrained(folder, **choice),
            URSAPipeline.from_pretrained(export),
        )
        assert_identical(ours("a fox").codes, theirs("a fox").codes)
    command("eval", folder)
    assert json.loads((folder / "eval.json").read_text())["step"] == 4

    shutil.rmtree(folder / "checkpoints/step-000002")
    said = command("export", folder, "--output", tmp_path / "left")
    assert "its checkpoint is gone" in said and "step-000004" in said


def test_step_0_may_be_the_best(train, tmp_path, command, monkeypatch):
    said, folder = train([0.1, 0.9, 0.9], 3), tmp_path / "my run"
    assert "Step 0 scored best" in command("export", folder)
    assert_identical(weights(folder / "export/start"), weights(TEACHER))
    monkeypatch.setattr(Distill, "validate", scoring([0.1, 0.05] + [0.1] * 5))
    command(*way_back(said))
    assert list(kept_steps(tmp_path / "my run-retry/checkpoints")) == [1, 6]


def test_step_0_binds_no_setting_of_a_run_that_failed_in_its_first_update(train, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Distill, "update", lambda *_: 1 / 0)
        train(COLLAPSE, 0)
    assert "Finished" in train([0.1] * 7, 0, {"distill.lora_rank": 2})


@pytest.mark.parametrize(
    ("pairing_steps", "lowered"),
    [
        (2, {"optimizer_student.params.lr"}),
        (3, {"optimizer_student.params.lr", "distill.pairing_lr"}),
        (4, {"distill.pairing_lr"}),
    ],
)
def test_the_rates_that_are_lowered_are_those_of_the_worse_steps(
    pairing_steps, lowered, train, tmp_path
):
    (fox := tmp_path / "fox.txt").write_text("fox\n")
    staged = {"distill.target_samples": 4, "distill.target_steps": 1, "distill.teacher_steps": 2}
    said = train(
        COLLAPSE, 3, staged | {"distill.pairing_steps": pairing_steps, "evaluation.data": fox}
    )
    assert {word.partition("=")[0] for word in way_back(said) if "lr=" in word} == lowered


def test_a_run_that_was_ranked_without_errors_is_ranked_where_it_resumes(
    train, tmp_path, monkeypatch
):
    def of_an_earlier_release(self, step):
        return Report(metrics={}, standing=Standing(step=step, distance=-step, basis="Fréchet"))

    monkeypatch.setattr(Distill, "validate", of_an_earlier_release)
    run(tmp_path / "my run", SCORED | {"training.max_train_steps": 2})
    assert (
        "stopped at step 4, since its last 2 evaluations were clearly worse than that of step 2"
        in train(COLLAPSE, 3)
    )


@pytest.mark.parametrize("every", [0, 1])
def test_a_stopped_run_whose_best_step_is_gone_goes_on(every, train, tmp_path):
    train(COLLAPSE, 3)
    shutil.rmtree(tmp_path / "my run/checkpoints/step-000002")
    assert "Finished" in train(COLLAPSE, 0, {"evaluation.every": every})


def test_a_fresh_start_sets_aside_the_scores_of_step_0(train, tmp_path, command):
    train([0.1, 0.9, 0.9], 3)
    command("eval", folder := tmp_path / "my run", "--best")
    train([0.1, 0.9, 0.9], 3, {"experiment.resume": False})
    assert [path.parent.name for path in folder.glob("*/start.json")] == ["set-aside-1"]
    command("export", folder)
    assert "No score tells" in (folder / "export/start/README.md").read_text()
