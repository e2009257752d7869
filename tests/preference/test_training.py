"""Whole runs: ranks, resumes, the result and bad input."""

import json
import math
import re
import shutil

import pytest
import torch

from tests.preference.support import PAIRS, pair, small, weights
from tests.training.ranks import Ranks
from tests.training.support import TEACHER, arguments, assert_identical, metrics, run
from trainer.errors import UserError
from trainer.models.ursa import URSA


def scores(folder):
    return json.loads((folder / "eval.json").read_text())


def validations(folder):
    return [line for line in metrics(folder) if "eval/loss" in line]


def test_held_out_winners_gain_on_their_losers(baseline):
    (last,) = validations(baseline[0])
    assert last["eval/accuracy"] > 0.5 and last["eval/margin"] > 0
    assert last["eval/preference_loss"] < math.log(2)
    # `eval` reads the checkpoint, and must still find the untuned reference.
    saved = {f"eval/{name}": value for name, value in scores(baseline[0]).items()}
    assert (saved.pop("eval/step"), saved.pop("eval/pairs")) == (3, 5)
    assert saved == pytest.approx({name: last[name] for name in saved}, abs=1e-6)


def test_two_ranks_with_two_rounds_equal_one(baseline, tmp_path):
    folder, settings = baseline
    changes = {"preference.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 2}
    changes |= {"training.activation_checkpointing": True, "experiment.sample_every": 3}
    Ranks(arguments(tmp_path, changes, settings), size=2).succeed()
    torch.testing.assert_close(weights(tmp_path), weights(folder), rtol=0, atol=2e-5)
    assert scores(tmp_path) == pytest.approx(scores(folder), abs=1e-4)
    assert list((tmp_path / "samples").glob("*.png"))


def test_a_resume_from_remote_pairs_is_exact_and_needs_the_reference(baseline, served, tmp_path):
    folder, settings = baseline
    shutil.copy(settings["preference.data"], served[0])
    remote = {"preference.data": f"{served[1]}/pairs.parquet", "training.max_train_steps": 1}
    run(tmp_path / "run", remote, settings)
    with pytest.raises(UserError, match=r"preference\.model"):
        run(tmp_path / "run", {"preference.model": folder / "checkpoints/final"}, settings)
    run(tmp_path / "run", base=settings)
    assert_identical(weights(tmp_path / "run"), weights(folder))


def test_the_export_is_the_policy_and_distill_takes_it(baseline, tmp_path, command):
    folder, settings = baseline
    command("export", folder, "--output", tmp_path / "teacher")
    exported = URSA.from_pretrained(tmp_path / "teacher").state_dict()
    assert_identical(exported, weights(folder))
    # A run of its own on the export starts from the likelihood that the first one ended with.
    changes = {"preference.model": tmp_path / "teacher", "training.max_train_steps": 1}
    run(tmp_path / "again", changes | {"optimizer.params.lr": 1e-12}, settings)
    before, after = (
        line["eval/loss"] - line["eval/preference_loss"]
        for line in (validations(folder)[-1], validations(tmp_path / "again")[0])
    )
    assert after == pytest.approx(before, abs=1e-5)
    changes = {"distill.teacher_ckpt": tmp_path / "teacher", "training.max_train_steps": 1}
    run(tmp_path / "student", changes)
    command("sample", folder, "--prompt", "a fox", "--steps", 2, "--output", tmp_path / "clips")
    assert json.loads((tmp_path / "clips/0000.json").read_text())["width"] == 6


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair(0) | {"codes_lose": [1, 2]}, r"pairs\.parquet.*: 2 codes do not fill"),
        (pair(0) | {"codes_lose": [64] * 12}, r"pairs\.parquet.*: code 64 is outside"),
        ({"caption": "a fox", "codes": [0] * 12, "shape": [2, 2, 3]}, 'no column "codes_'),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path, command):
    settings = small(tmp_path, [row]) | {"evaluation.holdout": 0}
    assert re.search(message, command(*arguments(tmp_path / "run", base=settings), status=2))


def test_a_student_is_refused(tmp_path):
    student = shutil.copytree(TEACHER, tmp_path / "student")
    record = {"num_inference_steps": 1, "num_frames": 1, "height": 4, "width": 4}
    (student / "sampling.json").write_text(json.dumps(record | {"student_mode": "baked"}))
    with pytest.raises(UserError, match="Tune its teacher"):
        run(tmp_path / "run", {"preference.model": student}, small(tmp_path))


def test_a_typed_control_token_stays_text(tmp_path):
    settings = small(tmp_path, [PAIRS[0] | {"caption": "a <|endoftext|>"}])
    settings |= {"training.max_train_steps": 1, "evaluation.holdout": 0}
    run(tmp_path / "text", base=settings)
    run(tmp_path / "token", {"training.split_special_tokens": False}, settings)
    assert metrics(tmp_path / "text")[0]["loss"] != metrics(tmp_path / "token")[0]["loss"]


@pytest.mark.parametrize("rank", [0, 64])
def test_the_real_model_fits_eight_large_gpus(rank, command):
    model = "preference.model=absent/models/URSA-1.7B-FSQ320"
    settings = ("config=ursa_1.7b_video_preference", model, f"preference.lora_rank={rank}")
    plan = command("plan", *settings, "--gpus", 8, "--gpu-memory", 80)
    assert "It fits" in plan and ("reference" in plan) == (rank == 0)


@pytest.mark.parametrize("verb", [[], ["plan"]])
def test_dpo_points_here(verb, tmp_path, command):
    settings = (f"dpo.model={TEACHER}", f"experiment.output_dir={tmp_path}")
    assert "preference recipe" in command(*verb, "config=dpo_sd35_medium", *settings, status=2)
