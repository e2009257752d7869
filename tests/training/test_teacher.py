"""What distillation takes from a teacher, and from its prompts' motion scores."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.training.support import (
    PROMPTS,
    TEACHER,
    assert_identical,
    load,
    run,
    student,
)
from trainer.errors import UserError

RECORD = {
    "num_frames": 2,
    "height": 4,
    "width": 6,
    "max_prompt_length": 8,
    "guidance_scale": 3.0,
    "guidance_trunc": 0.5,
    "negative_prompt": "blurry ${x}",
    "motion_score": 5.0,
    "num_inference_steps": 3,
}
STAGED = {"distill.target_samples": 6, "distill.target_steps": 2, "distill.teacher_steps": 3}


@pytest.fixture
def recorded(tmp_path):
    """Settings that leave everything to a teacher that has a sampling.json."""
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    (teacher / "sampling.json").write_text(json.dumps(RECORD))
    (tmp_path / "short.yaml").write_text(
        f"distill: {{teacher_ckpt: {teacher}, prompt_source: {PROMPTS}}}\n"
        "training: {max_train_steps: 1}\n"
        "experiment: {sample_every: 0, tensorboard: false}\n"
        "optimizer_student: {params: {lr: 0.01}}\n"
        "optimizer_aux: {params: {lr: 0.01}}\n"
    )
    base = {"config": tmp_path / "short.yaml"}
    assert load(tmp_path / "run", base=base)[1].distill.num_frames == 2  # Full size would not fit.
    return base


def final_record(folder):
    return json.loads((folder / "checkpoints/final/sampling.json").read_text())


def test_a_teachers_record_supplies_the_defaults(recorded, tmp_path, said):
    run(tmp_path / "run", base=recorded)
    assert final_record(tmp_path / "run").items() >= (RECORD | {"num_inference_steps": 1}).items()
    assert "WARNING" not in said()


def test_the_users_values_win_with_a_warning(recorded, tmp_path, said):
    run(tmp_path / "run", {"distill.motion_score": "null", "distill.width": 4}, recorded)
    record = final_record(tmp_path / "run")
    assert (record["motion_score"], record["width"], record["height"]) == (None, 4, 4)
    assert "distill.width is 4, not 6; distill.motion_score is null, not 5.0." in said()


def test_a_run_in_progress_keeps_its_values(tmp_path):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    changes = {"distill.teacher_ckpt": teacher}
    run(tmp_path / "run", changes | {"training.max_train_steps": 1})
    (teacher / "sampling.json").write_text(json.dumps(RECORD))
    assert run(tmp_path / "run", changes).settings.distill.motion_score is None
    afresh = load(tmp_path / "run", changes | {"experiment.resume": False})[1]
    assert afresh.distill.motion_score == 5


def test_weights_from_elsewhere_are_the_teacher_in_every_stage(tmp_path, baseline, command):
    command("export", baseline, "--output", tmp_path / "whole")
    run(tmp_path / "a", STAGED | {"distill.teacher_ckpt": tmp_path / "whole"})
    run(tmp_path / "b", STAGED | {"distill.teacher_weights": tmp_path / "whole/student.pt"})
    assert_identical(student(tmp_path / "a"), student(tmp_path / "b"))
    with pytest.raises(UserError, match="now holds other weights"):
        run(tmp_path / "b", STAGED)


@pytest.mark.parametrize(
    "method", [{}, STAGED | {"distill.pairing_steps": 1}], ids=["direct", "pool"]
)
def test_a_column_of_scores_equals_prompts_that_begin_with_them(method, tmp_path):
    (tmp_path / "scored.csv").write_text("caption,flow\nfox,5.04\nboat,\nsnow,0.9\n")
    (tmp_path / "typed.txt").write_text("motion=5.0, fox\nmotion=9.0, boat\nmotion=0.9, snow\n")
    column = {"distill.motion_column": "flow", "distill.motion_score": 9}
    run(tmp_path / "a", method | column | {"distill.prompt_source": tmp_path / "scored.csv"})
    run(tmp_path / "b", method | {"distill.prompt_source": tmp_path / "typed.txt"})
    assert_identical(student(tmp_path / "a"), student(tmp_path / "b"))
    assert final_record(tmp_path / "a")["motion_score"] == 9


def test_another_score_does_not_make_another_prompt(tmp_path, command):
    (tmp_path / "scored.csv").write_text("caption,flow\nfox,1\nboat,2\n")
    for name in ("fox", "boat"):
        (tmp_path / f"{name}.txt").write_text(name)
    changes = {"distill.prompt_source": tmp_path / "scored.csv", "distill.motion_column": "flow"}
    run(tmp_path / "run", STAGED | changes | {"evaluation.data": tmp_path / "boat.txt"})
    captions = pq.read_table(tmp_path / "run/pool.parquet")["caption"].to_pylist()
    assert set(captions) == {"motion=1.0, fox"}
    assert "row 1" in command("eval", tmp_path / "run", f"evaluation.data={tmp_path / 'fox.txt'}")


@pytest.mark.parametrize("cell", ["fast", "-2"])
def test_a_score_that_is_none_names_its_row(cell, tmp_path):
    (tmp_path / "scored.csv").write_text(f"caption,flow\nfox,1\nboat,{cell}\n")
    changes = {"distill.prompt_source": tmp_path / "scored.csv", "distill.motion_column": "flow"}
    with pytest.raises(UserError, match=rf"scored\.csv.*3.*`flow` is '?{cell}"):
        run(tmp_path / "run", changes)
