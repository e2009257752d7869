"""What distillation takes from a teacher, and from its prompts' motion scores."""

import json

import pyarrow.parquet as pq
import pytest

from tests.training.support import (
    assert_identical,
    run,
    student,
)
from trainer.errors import UserError

STAGED = {"distill.target_samples": 6, "distill.target_steps": 2, "distill.teacher_steps": 3}


def final_record(folder):
    return json.loads((folder / "checkpoints/final/sampling.json").read_text())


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
