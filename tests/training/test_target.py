"""Pool, fit and distillation in one command."""

import json
import os
import shutil
import signal
from functools import partial

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from tests.training.ranks import Ranks
from tests.training.support import (
    DATA,
    PROMPTS,
    ROOT,
    TEACHER,
    arguments,
    assert_identical,
    assert_same_training,
    load,
    metrics,
    run,
    student,
)
from trainer.compute.draws import Draws
from trainer.config.load import read_request
from trainer.engine.stop import StopVote
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.sampler import Sampler
from trainer.recipes import load_settings
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.distill.update import Distiller
from trainer.runs.checkpoint_format import Checkpoint

STAGED = {
    "distill.target_samples": 11,
    "distill.target_steps": 4,
    "distill.target_lr": 0.01,
    "distill.teacher_steps": 4,
    "distill.negative_prompt": "blurry",
    "distill.motion_score": 9,
    "experiment.save_every": 1,
}


def pool(folder):
    return pq.read_table(folder / "pool.parquet").to_pylist()


def target(folder):
    return URSA.from_pretrained(folder / "target/checkpoints/final").state_dict()


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("staged")
    run(folder, STAGED)
    return folder


@pytest.fixture
def sampled(monkeypatch):
    """The draws of every call of a sampler."""
    calls, sample = [], Sampler.sample
    monkeypatch.setattr(Sampler, "sample", lambda *a: calls.append(a[2]) or sample(*a))
    return calls


@pytest.mark.parametrize("pool_steps", [None, 6])
def test_the_pool_holds_the_guided_teachers_samples(pool_steps, staged, tmp_path):
    if pool_steps:
        run(tmp_path, STAGED | {"distill.pool_steps": pool_steps})
    teacher = URSACheckpoint(TEACHER, torch.device("cpu"))
    rows = pool(tmp_path if pool_steps else staged)
    sampler = Sampler(
        network=teacher.load(),
        path=teacher.path,
        grid=(2, 2, 3),
        steps=pool_steps or 4,
        corrected_jumps=bool(pool_steps),
        guidance=3,
        negative_ids=teacher.tokenizer.encode(["blurry"], 8),
    )
    ids = teacher.tokenizer.encode([f"motion=9.0, {row['caption']}" for row in rows], 8)
    wanted = sampler.sample(ids, Draws(42, 0, range(11), scope="pool "))
    assert [row["codes"] for row in rows] == wanted.flatten(1).tolist()
    assert len({row["caption"] for row in rows} & set(PROMPTS.read_text().splitlines())) == 11


@pytest.mark.parametrize("lora", [0, 4])
def test_one_command_equals_denoise_and_then_an_unguided_distillation(lora, tmp_path):
    run(tmp_path / "whole", STAGED | {"distill.lora_rank": lora})
    fit = {
        "config": DATA / "training/denoise.yaml",
        "denoise": "{from_scratch: false, batch_size_per_gpu: 4, max_prompt_length: 8}",
        "denoise.prompt_dropout": 0,
        "denoise.time_per_frame": False,
        "denoise.motion_score": 9,
        "denoise.lora_rank": lora,
        "denoise.model": TEACHER,
        "denoise.data": tmp_path / "whole/pool.parquet",
        "training": "{seed: 42, max_train_steps: 4}",
        "optimizer.params": "{lr: 0.01, eps: 0.001}",
        "lr_scheduler.params": "{lr_min: 0, warmup_steps: 0}",
        "experiment": "{sample_every: 0, tensorboard: false}",
    }
    run(tmp_path / "fit", base=fit)
    unguided = {
        "distill.teacher_ckpt": tmp_path / "fit/checkpoints/final",
        "distill.enable_teacher_cfg": False,
        "distill.lambda_kd": 0,
        "distill.motion_score": 9,
        "distill.lora_rank": lora,
    }
    run(tmp_path / "distilled", unguided)
    assert_identical(student(tmp_path / "whole"), student(tmp_path / "distilled"))
    assert metrics(tmp_path / "whole")[0]["backbone_passes"] == 4 * 5
    for weights in ("checkpoints/final", "target/checkpoints/final"):
        record = json.loads((tmp_path / "whole" / weights / "sampling.json").read_text())
        assert (record["guidance_scale"], record["student_mode"]) == (1, "baked")


def die_at(owner, method, call, number=signal.SIGKILL):
    original, calls = getattr(owner, method), []

    def dying(*given):
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return original(*given)

    setattr(owner, method, dying)


def test_every_stage_survives_a_kill_and_a_change_of_ranks(tmp_path, staged):
    def on(ranks, prepare):
        changes = STAGED | {"distill.batch_size_per_gpu": 4 // ranks}
        return Ranks(arguments(tmp_path, changes), ranks, prepare)

    assert on(2, partial(die_at, Sampler, "sample", 2)).wait()[0] == -signal.SIGKILL
    assert pq.read_table(tmp_path / "pool.parts").num_rows == 4
    stopped = on(1, partial(die_at, Sampler, "sample", 1, signal.SIGTERM)).succeed()
    assert "Stopped by SIGTERM" in stopped
    assert pq.read_table(tmp_path / "pool.parts").num_rows == 8
    assert on(2, partial(die_at, Denoise, "update", 4)).wait()[0] == -signal.SIGKILL
    assert (tmp_path / "pool.parquet").read_bytes() == (staged / "pool.parquet").read_bytes()
    killed = on(1, partial(die_at, Distiller, "update", 3))
    assert killed.wait() == [-signal.SIGKILL]
    assert f"Resuming from {tmp_path}/target/checkpoints/step-" in killed.output
    assert "Stage" not in on(2, None).succeed()
    torch.testing.assert_close(target(tmp_path), target(staged), rtol=0, atol=2e-5)
    assert_same_training(tmp_path, staged)


def test_a_second_run_takes_the_pool_and_the_target(tmp_path, staged, sampled, monkeypatch):
    monkeypatch.setattr(Denoise, "update", lambda *_: pytest.fail("it was fitted again"))
    run(tmp_path, STAGED | {"distill.reuse": staged, "distill.student_steps": 2})
    assert (sampled, pool(tmp_path)) == ([], pool(staged))
    assert_identical(target(tmp_path), target(staged))


@pytest.mark.parametrize(("samples", "drawn"), [(5, []), (13, [range(11, 13)])])
def test_a_pool_of_another_size_draws_only_the_rest(samples, drawn, tmp_path, staged, sampled):
    resized = STAGED | {"distill.target_samples": samples}
    run(tmp_path / "reused", resized | {"distill.reuse": staged})
    assert [draws.samples for draws in sampled] == drawn
    run(tmp_path / "fresh", resized)
    assert_identical(student(tmp_path / "reused"), student(tmp_path / "fresh"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill.teacher_cfg_scale": 5}, "teacher_cfg_scale was 3.0 and is now 5.0"),
        ({"distill.teacher_steps": 5}, "teacher_steps was 4 and is now 5"),
        ({"distill.pool_steps": 4}, "pool_steps was None and is now 4"),
        ({"evaluation.holdout": 6}, r"The pool of .*, row \d+: .* keeps for evaluation"),
        ({"distill.reuse": DATA}, "is not a run with a finished pool"),
        ({"distill.target_samples": 0}, "reuse applies only with"),
    ],
    ids=str,
)
def test_what_cannot_be_reused_is_refused(changes, message, tmp_path, staged):
    with pytest.raises(UserError, match=message):
        run(tmp_path, STAGED | {"distill.reuse": staged} | changes)


def test_an_earlier_pool_is_never_mistaken_for_this_runs_nor_lost(tmp_path, staged):
    folder = shutil.copytree(staged, tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    other = STAGED | {"distill.teacher_cfg_scale": 5}
    with pytest.raises(UserError, match=r"begun with other settings: distill\.teacher_cfg_scale"):
        run(folder, other)
    run(folder, other | {"experiment.resume": False})
    assert pool(folder / "set-aside-1") == pool(staged) != pool(folder)


@pytest.fixture
def half_drawn(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StopVote, "reason", lambda *_, **__: "a test")
        assert run(tmp_path, STAGED) is None
    return tmp_path


@pytest.mark.parametrize("change", [{"training.seed": 1}, {"evaluation.holdout": 6}])
def test_a_half_drawn_pool_is_not_finished_with_other_prompts_or_noise(change, half_drawn):
    recorded = (half_drawn / "config.yaml").read_text()
    with pytest.raises(UserError, match=r"those held out, or training\.seed differed"):
        run(half_drawn, STAGED | change)
    assert (half_drawn / "config.yaml").read_text() == recorded


def test_a_fresh_start_that_is_refused_leaves_the_earlier_run_in_place(tmp_path, staged):
    folder = shutil.copytree(staged, tmp_path / "run")
    afresh = {"experiment.resume": False, "distill.reuse": staged, "distill.teacher_steps": 5}
    with pytest.raises(UserError, match="drawn with other settings"):
        run(folder, STAGED | afresh)
    assert_identical(student(folder), student(staged))
    assert (folder / "config.yaml").read_text() == (staged / "config.yaml").read_text()


def test_the_fit_may_change_until_it_starts(half_drawn, staged):
    run(half_drawn, STAGED | {"distill.target_steps": 2})
    assert (pool(half_drawn), len(metrics(half_drawn / "target"))) == (pool(staged), 2)


def test_reuse_may_be_added_to_a_run_that_has_begun(half_drawn, staged, sampled):
    run(half_drawn, STAGED | {"distill.reuse": staged})
    assert (sampled, pool(half_drawn)) == ([], pool(staged))
    assert pq.read_table(half_drawn / "set-aside-1/pool.parts").num_rows == 4


def test_a_resume_needs_its_own_target(tmp_path, staged):
    folder, longer = shutil.copytree(staged, tmp_path / "run"), {"training.max_train_steps": 4}
    shutil.rmtree(folder / "target")
    with pytest.raises(UserError, match="target/checkpoints/final is gone"):
        run(folder, STAGED | longer)
    shutil.copytree(TEACHER, folder / "target/checkpoints/final")
    with pytest.raises(UserError, match="target folder now holds other weights"):
        run(folder, STAGED | longer)


def test_the_targets_checkpoints_go_where_the_runs_do(tmp_path):
    run(tmp_path / "run", STAGED | {"experiment.checkpoint_dir": tmp_path / "disk"})
    assert (tmp_path / "run/target/checkpoints/final").resolve().is_relative_to(tmp_path / "disk")


def test_the_target_saves_its_optimiser_only_if_the_run_does(tmp_path, staged):
    run(tmp_path, STAGED | {"experiment.save_optimizer_state": False})
    for folder, has_it in [(staged, True), (tmp_path, False)]:
        names = Checkpoint.open(folder / "target/checkpoints/step-000004").names()
        assert any("/optimizer/" in name for name in names) == has_it


@pytest.mark.parametrize(("version", "pool_steps"), [(1, "null"), (2, 3)])
def test_a_stored_pool_is_reused(version, pool_steps, tmp_path, sampled):
    stored = DATA / f"training/target-v{version}"
    run(tmp_path, STAGED | {"distill.reuse": stored, "distill.pool_steps": pool_steps})
    assert (sampled, pool(tmp_path)) == ([], pool(stored))


def test_a_run_of_an_earlier_shipped_config_goes_on_as_it_began(half_drawn, staged, said):
    """Its config has since been given corrected jumps, and other lengths and temperatures."""
    config = (half_drawn / "config.yaml").read_text().replace("  target_kl_share: 0.0\n", "")
    (half_drawn / "config.yaml").write_text(config.replace("pool_steps: null", "pairing_pull: 0.5"))
    shutil.copy(DATA / "training/target-v1/target.json", half_drawn)

    typed = {"config": "ursa_1.7b_video_1step"}
    run(half_drawn, {"training.max_train_steps": 2}, typed)
    run(half_drawn, {"training.max_train_steps": 3}, typed)
    assert pool(half_drawn) == pool(staged)
    assert_identical(student(half_drawn), student(staged))
    assert said().count("An earlier release's ursa_1.7b_video_1step began this run") == 2
    for other in ({"experiment.resume": False}, {"config": "ursa_1.7b_video_2step"}):
        changes = other | {"distill.teacher_ckpt": TEACHER}
        assert load(half_drawn, changes, typed)[1].distill.pool_steps == 20


def test_such_a_run_is_resumed_where_it_is_now(half_drawn, monkeypatch):
    stored = (half_drawn / "config.yaml").read_text()
    assert "resume: true" in stored
    moved = half_drawn / "experiments/moved"
    moved.mkdir(parents=True)
    (moved / "config.yaml").write_text(stored.replace("resume: true", "resume: false"))
    monkeypatch.chdir(half_drawn)
    typed = ["experiment.name=moved", "distill.pool_steps=null"]
    settings = load_settings(read_request(ROOT / "configs/ursa_1.7b_video_1step.yaml", typed))
    assert settings.distill.target_steps == STAGED["distill.target_steps"]
    assert (settings.experiment.folder.resolve(), settings.experiment.resume) == (moved, True)


@pytest.mark.parametrize("lora", [0, 4])
def test_the_fit_mixes_the_guided_prediction_with_the_pools_codes(lora, tmp_path):
    (tmp_path / "fox.txt").write_text("a fox\n")
    changes = {"distill.prompt_source": tmp_path / "fox.txt", "distill.target_samples": 1}
    changes |= {"distill.target_kl_share": 0.75, "distill.teacher_cfg_trunc": 0.15}
    run(tmp_path / "run", STAGED | changes | {"distill.lora_rank": lora})

    teacher, draws = URSACheckpoint(TEACHER, torch.device("cpu")), Draws(42, 0, range(4))
    clean = torch.tensor([pool(tmp_path / "run")[0]["codes"]] * 4)
    times = teacher.path.training_time(draws.uniform("time of frame 0"))
    noisy = teacher.path.corrupt(clean.view(4, 2, 2, 3), times, draws.key("noise"))
    cond, uncond = (
        teacher.load().visual_logits(teacher.tokenizer.encode([text] * 4, 8), noisy)
        for text in ("motion=9.0, a fox", "blurry")
    )
    assert 0 < (times < 0.15).sum() < 4
    guided = uncond.lerp(cond, torch.tensor(1 + 2.0 * (times < 0.15)).float()[:, None, None])
    kl = F.kl_div(cond.log_softmax(-1), guided.softmax(-1), reduction="none").sum(-1).mean()
    wanted = 0.25 * F.cross_entropy(cond.flatten(0, 1), clean.flatten()) + 0.75 * kl
    assert metrics(tmp_path / "run/target")[0]["loss"] == pytest.approx(wanted.item(), rel=1e-5)


def test_the_pool_shares_neither_prompts_nor_noise_with_evaluation(tmp_path):
    (tmp_path / "all.txt").write_text("fox\nboat\nboat\n")
    (tmp_path / "boat.txt").write_text("boat\n")
    (tmp_path / "fox.txt").write_text("fox\n")
    unseen = {
        "distill.prompt_source": tmp_path / "all.txt",
        "evaluation.data": tmp_path / "boat.txt",
    }
    run(tmp_path / "unseen", STAGED | unseen)
    assert [row["caption"] for row in pool(tmp_path / "unseen")] == ["fox"] * 11
    with pytest.raises(UserError, match="leaves none for the pool"):
        run(tmp_path / "none", STAGED | unseen | {"evaluation.data": tmp_path / "all.txt"})

    # With one prompt everywhere, shared noise would give the same samples.
    same = {"distill.prompt_source": tmp_path / "fox.txt", "evaluation.every": 3}
    run(tmp_path / "same", STAGED | same | {"evaluation.samples_per_prompt": 11})
    grids = [row["codes"] for row in pool(tmp_path / "same")]
    for name in ("reference", "many_steps"):
        (path,) = tmp_path.glob(f"same/evaluations/teacher-*/{name}.safetensors")
        grids += load_file(path)["codes"].flatten(1).tolist()
    assert len(set(map(tuple, grids))) == 33


@pytest.mark.parametrize("is_in_pool", [False, True])
def test_eval_never_calls_a_pools_prompt_held_out(is_in_pool, tmp_path, staged, command):
    folder, prompts = shutil.copytree(staged, tmp_path / "run"), tmp_path / "prompts.txt"
    prompts.write_text(pool(staged)[0]["caption"] if is_in_pool else "boat boat fox")
    printed = command("eval", folder, f"evaluation.data={prompts}")
    assert json.loads((folder / "eval.json").read_text())["held_out"] is not is_in_pool
    assert ("pool.parquet, row 1" in printed) is is_in_pool


@pytest.mark.parametrize(
    ("changes", "message", "times"),
    [
        ({"distill.teacher_cfg_scale": 7}, "distill.target_samples=N", 1),
        ({"distill.teacher_cfg_scale": 7, **STAGED}, "distill.target_samples=N", 0),
        (
            {"distill.target_steps": 9},
            "only with distill.target_samples above 0: distill.target_steps",
            1,
        ),
        (STAGED, "only when distill.target_samples is 0: distill.kd_min_t", 1),
    ],
)
def test_advice_on_the_two_methods(changes, message, times, tmp_path, said):
    run(tmp_path, changes)
    assert said().count(message) == times


def test_plan_counts_every_stage(tmp_path, staged, command):
    plan = json.loads(command("plan", *arguments(tmp_path, STAGED), "--gpus=1", "--json"))
    config = URSA.from_pretrained(TEACHER).config
    backbone, head = config.backbone_flops(8 + 1 + 12), config.head_flops(12)
    stages = {name: stage["flops"] for name, stage in plan["stages"].items()}
    assert stages == {
        "pool": 11 * 3 * (2 * backbone + head),
        "target": 4 * 4 * 3 * (backbone + head),
        "bridge": 3 * plan["flops_per_step"],
    }
    assert plan["flops"] == sum(stages.values())
    assert plan["forward_passes"] == metrics(staged)[0]["backbone_passes"]


@pytest.mark.parametrize(("every", "most"), [(0, 1), (2, 2), (3, 32)])
def test_plan_counts_the_samples_that_evaluation_draws(every, most, tmp_path, command, monkeypatch):
    changes = {
        "distill.teacher_steps": 4,
        "distill.student_steps": 2,
        "evaluation.holdout": 2,
        "evaluation": f"{{every: {every}, max_prompts: {most}, samples_per_prompt: 3}}",
        "experiment.sample_every": 0,
    }
    sequences, sample, branches = [], Sampler.sample, URSA.branches

    def noted(network, codes, prompts, negative, adapter):
        sequences.append(len(codes) * (1 if negative is None else 2))
        return branches(network, codes, prompts, negative, adapter)

    def counted(*given):
        with monkeypatch.context() as patch:
            patch.setattr(URSA, "branches", noted)
            return sample(*given)

    monkeypatch.setattr(Sampler, "sample", counted)
    command(*arguments(tmp_path, changes))
    monkeypatch.setattr(TransformerConfig, "head_flops", lambda *_: 0)
    monkeypatch.setattr(TransformerConfig, "backbone_flops", lambda *_: 1)
    plan = json.loads(command("plan", *arguments(tmp_path, changes), "--gpus=1", "--json"))
    planned = [plan["stages"][name]["flops"] for name in ("teacher evaluation", "evaluation")]
    assert sum(planned) == sum(sequences)
