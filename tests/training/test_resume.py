"""Checkpoints, and runs that continue from them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.training.ranks import Ranks
from tests.training.support import (
    DATA,
    PROMPTS,
    TEACHER,
    arguments,
    assert_identical,
    assert_same_training,
    metrics,
    repeatable_metrics,
    run,
    student,
)
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.checkpoints import CheckpointWriter


@pytest.fixture
def folder(tmp_path, baseline):
    return shutil.copytree(baseline, tmp_path / "run")


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "changes",
    [
        {"training.ema_decay": 0.5, "experiment.sample_every": 1},
        {"distill.lora_rank": 2, "training.gradient_accumulation_steps": 2},
        {"training.mixed_precision": "fp16", "distill.teacher_cfg_scale": 7},
        {
            "optimizer_aux.target": "torch.optim.SGD",
            "optimizer_aux.params": "{betas: null, eps: null, momentum: 0.9}",
        },
    ],
    ids=str,
)
def test_a_resumed_run_is_the_same_bit_for_bit(changes, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    run(whole, changes | {"training.max_train_steps": 5})
    for steps in (2, 5):  # The 14 prompts run out in step 4.
        run(parts, changes | {"training.max_train_steps": steps})
    assert repeatable_metrics(parts) == repeatable_metrics(whole)
    last = "checkpoints/step-000005/rank-00000.safetensors"
    assert_identical(load_file(parts / last), load_file(whole / last))


def test_a_run_moves_between_world_sizes(tmp_path, baseline):
    for steps, size, sharding in ((1, 2, "replicated"), (2, 4, "zero3")):
        changes = {"training.max_train_steps": steps, "distill.batch_size_per_gpu": 4 // size}
        Ranks(arguments(tmp_path, changes | {"parallel.sharding": sharding}), size).succeed()
    run(tmp_path)
    assert_same_training(tmp_path, baseline)


@pytest.mark.parametrize("batch", [2, 7])
def test_the_global_batch_may_change(batch, folder, said):
    run(folder, {"training.max_train_steps": 5, "distill.batch_size_per_gpu": batch})
    assert f"distill.batch_size_per_gpu was 4 and is now {batch}" in said()
    assert [line["step"] for line in metrics(folder)] == [1, 2, 3, 4, 5]


def test_a_new_learning_rate_takes_effect(folder):
    run(folder, {"training.max_train_steps": 4, "optimizer_student.params.lr": 0.001})
    before, after = (line["student_lr"] for line in metrics(folder)[-2:])
    assert after < 0.001 < before


def test_the_moving_average(tmp_path):
    run(tmp_path, {"training.ema_decay": 0.75, "experiment.save_every": 1})
    name = "lm_head.weight"
    average = load_file(TEACHER / "transformer/diffusion_pytorch_model.safetensors")[name].double()
    for step in (1, 2, 3):
        weights = Checkpoint.open(tmp_path / f"checkpoints/step-00000{step}")
        average = 0.75 * average + 0.25 * weights.read(f"student/weights/{name}")
    torch.testing.assert_close(student(tmp_path, "student_ema.pt")[name], average.float())


def test_the_last_few_are_kept(tmp_path):
    run(tmp_path, {"training.max_train_steps": 9, "experiment.save_every": 2})
    assert saved(tmp_path) == ["final", "step-000006", "step-000008", "step-000009"]
    run(tmp_path, {"training.max_train_steps": 10, "experiment.keep_last": 1})
    assert saved(tmp_path) == ["final", "step-000010"]


def test_resume_iter_picks_a_step_and_sets_later_ones_aside(folder, baseline):
    run(folder, {"experiment.resume_iter": 1, "training.max_train_steps": 2})
    assert saved(folder) == ["final", "step-000001", "step-000002"]
    assert repeatable_metrics(folder) == repeatable_metrics(baseline)[:2]
    assert (folder / "set-aside-1/step-000003/manifest.json").exists()
    assert_identical(torch.load(folder / "set-aside-1/final/student.pt"), student(baseline))


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl"])
def test_another_programs_files_are_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} is not from a run of this trainer"):
        run(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_finished_run_is_not_trained_again(folder, baseline, said):
    shutil.rmtree(folder / "checkpoints/final")
    run(folder, {"distill.lambda_kd": 0})
    assert "no steps left" in said()
    assert (folder / "config.yaml").read_text() == (baseline / "config.yaml").read_text()
    assert metrics(folder) == metrics(baseline)
    assert_identical(student(folder), student(baseline))


@pytest.mark.parametrize(
    "damage",
    [
        lambda step: flip_a_bit(step / "rank-00000.safetensors"),
        lambda step: flip_a_bit(step / "manifest.json"),
        lambda step: (step / "rank-00000.safetensors").unlink(),
        lambda step: (step / "manifest.json").write_text(""),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(damage, folder, baseline, said):
    damage(folder / "checkpoints/step-000003")
    with pytest.raises(UserError, match="step-000003"):
        run(folder, {"experiment.resume_iter": 3})
    run(folder, {"experiment.keep_last": 1})
    assert "Passing over a damaged checkpoint" in said()
    assert repeatable_metrics(folder) == repeatable_metrics(baseline)
    assert_identical(student(folder), student(baseline))


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(folder):
    for file in folder.glob("checkpoints/step-*/rank-00000.safetensors"):
        flip_a_bit(file)
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        run(folder)


def test_a_saved_weight_that_is_not_finite_is_named(tmp_path):
    bad = torch.tensor([1, torch.nan])
    state = State({"weights/a": bad, "ema/a": bad})
    writer = CheckpointWriter(tmp_path, 0, World())
    writer.save(1, {"model": state})
    writer.wait()
    model = Checkpoint.open(tmp_path / "step-000001").within("model")
    assert model.read("weights/a", slice(0, 1)) == 1
    for part in ("weights", "ema"):
        with pytest.raises(UserError, match=f"step-000001: model/{part}/a holds NaN"):
            model.within(part).read("a")


def test_a_newer_format_is_refused(folder):
    manifest = folder / "checkpoints/step-000003/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format 99, from a newer release"):
        run(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.seed": 1}, "training.seed was 42 and is now 1"),
        ({"distill.height": 8}, "distill.height was 4"),
        ({"distill.student_mode": "baked"}, "distill.student_mode was"),
        ({"distill.lora_rank": 2}, "distill.lora_rank was 0"),
        ({"optimizer_aux.target": "torch.optim.Adam"}, "optimizer_aux.target was"),
        ({"evaluation.holdout": 2}, "holdout was 0"),
        ({"prompt_dataloader.filter": "caption LIKE '%a%'"}, "cannot be resumed"),
        ({"training.max_train_steps": 2}, "is past training.max_train_steps=2"),
        ({"experiment.resume_iter": 7}, "no checkpoint of step 7. It has: 1, 2, 3"),
    ],
)
def test_changes_that_would_corrupt_the_run_are_refused(changes, message, folder, baseline):
    with pytest.raises(UserError, match=message):
        run(folder, changes)
    for name in ("config.yaml", "metrics.jsonl", "checkpoints/final/student.pt"):
        assert (folder / name).read_bytes() == (baseline / name).read_bytes()


def test_inputs_may_move_but_not_change(folder, tmp_path):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    prompts = shutil.copyfile(PROMPTS, tmp_path / PROMPTS.name)
    moved = {"distill.teacher_ckpt": teacher, "distill.prompt_source": prompts}
    assert run(folder, moved | {"training.max_train_steps": 4}).checkpoint.step == 4

    prompts.write_text(PROMPTS.read_text().replace("red", "blue"))
    with pytest.raises(UserError, match=r"prompts\.txt"):
        run(folder, moved | {"training.max_train_steps": 5})


def test_an_input_that_a_checkpoint_lacks_is_guarded_from_then_on(folder, monkeypatch):
    inputs, added = URSACheckpoint.inputs, {"vocabulary": "first"}
    monkeypatch.setattr(URSACheckpoint, "inputs", lambda *given: inputs(*given) | added)
    run(folder, {"training.max_train_steps": 4})
    added["vocabulary"] = "second"
    with pytest.raises(UserError, match="vocabulary now holds other"):
        run(folder, {"training.max_train_steps": 5})


@pytest.mark.parametrize("part", ["weights", "path"])
def test_a_changed_teacher_is_refused(part, folder, tmp_path):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    if part == "weights":
        file = teacher / "transformer/diffusion_pytorch_model.safetensors"
        save_file({name: 2 * weight for name, weight in load_file(file).items()}, file)
    else:
        file = teacher / "scheduler/scheduler_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"c": 50}))
    with pytest.raises(UserError, match="teacher_ckpt now holds other weights"):
        run(folder, {"distill.teacher_ckpt": teacher, "training.max_train_steps": 5})


# Written by two ranks after two steps of these settings. It must open in every later release.
FORMAT_1 = {"distill.lora_rank": 1, "training.ema_decay": 0.5}


def test_format_1_resumes(tmp_path):
    old = shutil.copytree(DATA / "training/checkpoint-v1", tmp_path / "old")
    for folder in (old, tmp_path / "new"):
        run(folder, FORMAT_1)
    assert [line["step"] for line in metrics(old)] == [3]
    for name in ("student.pt", "student_ema.pt"):
        wanted = student(tmp_path / "new", name)
        torch.testing.assert_close(student(old, name), wanted, rtol=0, atol=2e-5)
