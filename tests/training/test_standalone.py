"""A student that has lost its checkpoints, or never had a run."""

import json
import shutil

import pytest

from tests.training.support import PROMPTS, TEACHER, assert_identical, run, student
from trainer.models.ursa import URSA

SCORED = {"evaluation.data": PROMPTS, "evaluation.max_prompts": 2, "evaluation.teacher_steps": 3}
ARGUMENTS = [*(f"{key}={value}" for key, value in SCORED.items()), "training.seed=42"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    changes = {"distill.student_steps": 2, "distill.motion_score": 9, "training.ema_decay": 0.5}
    run(folder, SCORED | changes)
    return folder


def scores(folder):
    written = json.loads((folder / "eval.json").read_text())
    return {name: written[name] for name in ("frechet", "variance", "motion")}


def test_an_export_scores_as_its_run(trained, tmp_path, command):
    export = tmp_path / "export"
    command("export", trained, "--output", export)
    command("eval", export, f"distill.teacher_ckpt={TEACHER}", *ARGUMENTS, "--output", tmp_path)
    assert scores(tmp_path) == scores(trained)
    assert json.loads((tmp_path / "eval.json").read_text())["held_out"] is None


def test_bare_weights_score_as_their_run_once_they_are_described(trained, tmp_path, command):
    weights = shutil.copy(trained / "checkpoints/final/student.pt", tmp_path)
    described = "num_frames=2 height=4 width=6 max_prompt_length=8 motion_score=9 student_steps=2"
    described = [f"distill.{pair}" for pair in (*described.split(), "teacher_cfg_scale=3")]
    described.append("distill.student_mode=guided")
    command("eval", TEACHER, "--weights", weights, *ARGUMENTS, *described, "--output", tmp_path)
    assert scores(tmp_path) == scores(trained)


def test_a_run_with_only_final_is_scored_and_exported(trained, tmp_path, command):
    ignored = shutil.ignore_patterns("step-*", "eval*")
    folder = shutil.copytree(trained, tmp_path / "run", ignore=ignored)
    command("eval", folder)
    assert scores(folder) == scores(trained)
    command("export", folder, "--ema", "--output", tmp_path / "export")
    exported = URSA.from_pretrained(tmp_path / "export").state_dict()
    assert_identical(exported, student(trained, "student_ema.pt"))
    assert (tmp_path / "export/student.pt").is_file()
    assert json.loads((tmp_path / "export/sampling.json").read_text())["times"] == [0, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*ARGUMENTS, "distill.student_steps=1"], "is not a distilled student"),
        (["--weights={}"], "needs prompts: evaluation.data=FILE"),
        (["--weights={}", *ARGUMENTS, "distill.student_steps=4"], "student_steps does not apply"),
    ],
)
def test_what_is_missing_or_idle_is_named(arguments, message, trained, tmp_path, command):
    arguments = [word.format(trained / "checkpoints/final/student.pt") for word in arguments]
    assert message in command("eval", TEACHER, *arguments, "--output", tmp_path, status=2)
