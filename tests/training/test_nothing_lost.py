"""With default settings, no command costs a run, or another command, its work."""

import errno
import json
import os
import re
import shutil
import stat
import threading
from contextlib import ExitStack

import pytest
import torch

from tests.training.ranks import Ranks
from tests.training.support import (
    DATA,
    PROMPTS,
    TEACHER,
    arguments,
    assert_same_training,
    load,
    run,
)
from tests.training.test_target import STAGED
from trainer.commands.open_model import Choice, open_model
from trainer.engine.global_batch import GlobalBatch
from trainer.engine.validation import Report
from trainer.errors import UserError
from trainer.io.files import new_folder
from trainer.io.locks import reserved_numbers
from trainer.models.ursa.decoders.blocks import Decoder
from trainer.models.ursa.family import URSAModel
from trainer.pipeline import URSAPipeline
from trainer.recipes.ursa.distill.recipe import Distill
from trainer.runs.folder import RunFolder, saved_steps
from trainer.runs.saved import Standing

SCORED = {"evaluation.holdout": 2, "distill.teacher_steps": 2}
PRUNED = {"experiment.save_every": 1, "experiment.keep_last": 1}
SMALL_SAMPLE = ["--frames", 1, "--height", 4, "--width", 4, "--prompt-length", 4, "--steps", 1]


def steps(folder):
    return list(saved_steps(folder / "checkpoints"))


def until(step, **more):
    return {"training.max_train_steps": step, **more}


def test_the_best_step_of_each_basis_stays(tmp_path, monkeypatch):
    distances = {0: 9, 1: 1, 2: 5, 3: 9, 4: 7, 5: 8, 6: 2, 7: 3}

    def train(last, basis):
        def validate(_, step):
            standing = Standing(step=step, distance=distances[step], error=9.0, basis=basis)
            return Report(metrics={}, standing=standing)

        monkeypatch.setattr(Distill, "validate", validate)
        run(tmp_path, SCORED | PRUNED | until(last) | {"evaluation.every": 1})
        return steps(tmp_path), open_model(str(tmp_path), Choice(best=True)).run.checkpoint.step

    assert train(2, "first") == ([1, 2], 1)
    assert train(5, "second") == ([1, 4, 5], 4)
    assert train(7, "first") == ([1, 4, 7], 1)


def test_a_checkpoint_stays_while_it_is_read(tmp_path):
    run(tmp_path, PRUNED)
    with ExitStack() as held:
        _, saved = open_model(str(tmp_path), Choice(), held)
        run(tmp_path, PRUNED | until(5))
        assert steps(tmp_path) == [3, 5]
        assert saved.weights("student").read("lm_head.weight").any()
        with pytest.raises(UserError, match="step-000003, which another command is reading"):
            run(tmp_path, {"experiment.resume": False})
    run(tmp_path, PRUNED | until(6))
    assert steps(tmp_path) == [6]


@pytest.mark.parametrize("model", ["", "checkpoints/step-000003/export"])
def test_a_pipeline_holds_its_checkpoint(model, tmp_path):
    run(tmp_path, PRUNED | {"experiment.export_checkpoints": True})
    pipeline = URSAPipeline.from_pretrained(tmp_path / model)
    run(tmp_path, PRUNED | until(4))
    assert pipeline("a fox").codes.shape == (1, 2, 2, 3)
    del pipeline
    run(tmp_path, PRUNED | until(5))
    assert steps(tmp_path) == [5]


@pytest.mark.parametrize("name", ["eval", "export", "sample"])
def test_each_command_holds_its_checkpoint(name, tmp_path, monkeypatch, command):
    folder = tmp_path / "run"
    run(folder, PRUNED | SCORED)
    owner, method = (Distill, "evaluate") if name == "eval" else (URSAModel, name)
    work = getattr(owner, method)

    def after_more_training(*given):
        monkeypatch.setattr(owner, method, work)
        run(folder, PRUNED | SCORED | until(4))
        return work(*given)

    monkeypatch.setattr(owner, method, after_more_training)
    command(name, folder, *(["--prompt", "a", "--output", tmp_path] if name == "sample" else []))
    assert steps(folder) == [3, 4]


def test_scores_with_other_settings_leave_the_runs_own(tmp_path, command):
    run(tmp_path, SCORED)
    own = {path: path.read_text() for path in tmp_path.rglob("*.json") if "eval" in str(path)}
    for count in (3, 4):
        command("eval", tmp_path, f"evaluation.samples_per_prompt={count}")
    command("eval", tmp_path, "training.device=cpu", "evaluation.samples_per_prompt=2")
    assert {path: path.read_text() for path in own} == own
    others = [json.loads(p.read_text()) for p in tmp_path.glob("evaluations/step-000003-*.json")]
    found = {(s["samples"], s["changed_settings"]["evaluation.samples_per_prompt"]) for s in others}
    assert found == {(6, 3), (8, 4)}


def test_going_back_happens_once_unless_the_course_changes(tmp_path, said):
    every = {"experiment.save_every": 1, "experiment.keep_last": 0}
    run(tmp_path, every)
    back = every | {"experiment.resume_iter": 1, "optimizer_student.params.lr": 0.005}
    for last in (3, 4, 4):
        run(tmp_path, back | until(last))
    assert [path.name for path in tmp_path.glob("set-aside-*")] == ["set-aside-1"]
    assert said().count("step-000001\n") == 2  # Saved once, and resumed from once.
    run(tmp_path, back | until(4) | {"distill.rehearse": False, "prompt_dataloader.num_workers": 1})
    assert not (tmp_path / "set-aside-2").exists()
    run(tmp_path, back | until(2) | {"optimizer_student.params.lr": 0.001})
    assert steps(tmp_path) == [1, 2]
    assert (tmp_path / "set-aside-2/step-000004").exists()


@pytest.mark.parametrize("staged", [{}, STAGED], ids=["in the steps", "in the pool"])
def test_fewer_ranks_keep_the_global_batch(staged, tmp_path, said):
    halves = staged | {"distill.batch_size_per_gpu": 2}
    first = halves | {"experiment.time_limit_minutes": 1e-6}
    assert "Stopped by" in Ranks(arguments(tmp_path / "moved", first), 2).succeed()
    for last in (2, 3):
        run(tmp_path / "moved", halves | until(last))
    assert "gradient_accumulation_steps=2 keeps the global batch on 1 rank" in said()
    run(tmp_path / "whole", staged)
    assert_same_training(tmp_path / "moved", tmp_path / "whole")


@pytest.mark.parametrize(
    ("ranks", "changes", "rounds"),
    [(4, {}, 4), (4, {"distill.batch_size_per_gpu": 2}, 1), (1, {}, 1)],
)
def test_a_stored_batch_holds_until_the_user_changes_it(ranks, changes, rounds, tmp_path):
    stored = json.loads((DATA / "training/batch-v1.json").read_text()) | {"ranks": ranks}
    run(tmp_path, until(1))
    (tmp_path / "batch.json").write_text(json.dumps(stored))
    assert run(tmp_path, until(2) | changes).settings.training.gradient_accumulation_steps == rounds


def test_the_batch_follows_the_last_start_and_not_the_first(tmp_path, said):
    settings, rounds = load(tmp_path)[1], []
    for ranks in (1, 8, 4, 3, 9, 1):
        batch = GlobalBatch.of(settings, ranks)
        batch.write(RunFolder(tmp_path))
        rounds.append(batch.rounds)
    assert rounds == [1, 1, 2, 3, 1, 9]
    assert re.findall(r"is (\S+) times", said()) == ["8", "1.12"]


def test_a_resume_from_the_runs_own_config_keeps_the_batch(tmp_path):
    run(tmp_path, until(1))
    (tmp_path / "batch.json").write_text((DATA / "training/batch-v1.json").read_text())
    run(tmp_path, until(2))
    settings = load(tmp_path, base={"config": tmp_path / "config.yaml"})[1]
    assert GlobalBatch.of(settings, 4).rounds == 1


def test_a_start_that_kept_nothing_binds_no_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(Distill, "update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, {"training.gradient_accumulation_steps": 4})
    settings = load(tmp_path, {"training.gradient_accumulation_steps": 4})[1]
    assert GlobalBatch.of(settings, 8).rounds == 4


def test_a_run_without_a_stored_batch_takes_its_checkpoints(tmp_path):
    halves = {"distill.batch_size_per_gpu": 2}
    Ranks(arguments(tmp_path, halves | until(1)), 2).succeed()
    (tmp_path / "batch.json").unlink()
    assert run(tmp_path, halves).settings.training.gradient_accumulation_steps == 2


def test_a_run_continues_on_mended_data_if_told_to(tmp_path):
    prompts = shutil.copy(PROMPTS, tmp_path / "prompts.txt")
    own = {"distill.prompt_source": prompts, "prompt_dataloader.shuffle_files": False}
    own |= {"prompt_dataloader.shuffle_buffer": 0}
    run(tmp_path / "mended", own | until(1))
    *lines, _ = prompts.read_text().splitlines()
    prompts.write_text("\n".join([*lines, "a mended prompt"]))
    with pytest.raises(UserError, match=r"give experiment\.allow_changed_data=true"):
        run(tmp_path / "mended", own)
    run(tmp_path / "mended", own | {"experiment.allow_changed_data": True} | until(2))
    run(tmp_path / "mended", own | until(9))
    run(tmp_path / "whole", own | until(9))
    assert_same_training(tmp_path / "mended", tmp_path / "whole")


def test_two_samplers_get_different_numbers(tmp_path, monkeypatch, command):
    def sample(prompt):
        command("sample", TEACHER, *SMALL_SAMPLE, *["--prompt", prompt] * 2, "--output", tmp_path)

    def interrupted(*given):
        monkeypatch.setattr(Decoder, "clip", clip)
        sample("second")
        return clip(*given)

    clip = Decoder.clip
    monkeypatch.setattr(Decoder, "clip", interrupted)
    sample("first")
    made = [json.loads(path.read_text())["prompt"] for path in sorted(tmp_path.glob("*.json"))]
    assert made == ["first", "first", "second", "second"]
    assert len(list(tmp_path.iterdir())) == 8


def test_a_killed_samplers_numbers_are_free_again(tmp_path):
    (tmp_path / ".reserved-up-to-50").touch()
    (tmp_path / "0002.png").touch()
    with reserved_numbers(tmp_path, 4) as first:
        assert first == 3
    assert [path.name for path in tmp_path.iterdir()] == ["0002.png"]


def test_the_second_of_two_exports_is_refused(tmp_path):
    failures = []

    def second():
        try:
            with new_folder(tmp_path / "out") as draft:
                (draft / "second").touch()
        except UserError as error:
            failures.append(str(error))

    rival = threading.Thread(target=second)
    with new_folder(tmp_path / "out") as draft:
        (draft / "first").touch()
        rival.start()
        rival.join(0.3)
    rival.join()
    assert "exists and is not empty" in failures[0]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["first", "out"]


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_follow_the_umask(umask, tmp_path, command):
    earlier = os.umask(umask)
    try:
        run(tmp_path / "run", SCORED | STAGED)
        command("export", tmp_path / "run")
    finally:
        os.umask(earlier)
    made = [path for path in tmp_path.rglob("*") if path.is_file() and "index" not in path.parts]
    assert {stat.S_IMODE(path.stat().st_mode) for path in made} == {0o666 & ~umask}


def test_names_and_secrets_reach_no_terminal(tmp_path, command):
    folder = tmp_path / "x\x1b[2J\nerror: forged"
    outputs = [
        command("sample", TEACHER, *SMALL_SAMPLE, "--prompt", "a", "--output", folder),
        command(*arguments(folder / "run")),
        command("export", folder / "absent", status=2),
        command("configs", "video_demo", f"https://a.test/b?sig=SECRET {folder}", status=2),
    ]
    for output in outputs:
        assert "forged" in output
        assert not any(raw in output for raw in ("\x1b[2J", "\nerror: forged", "SECRET"))


def test_a_full_disk_elsewhere_is_named(tmp_path, monkeypatch, command):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device", "/scratch/triton/kernel.so")

    monkeypatch.setattr(Distill, "update", fail)
    output = command(*arguments(tmp_path), status=2)
    assert "/scratch/triton cannot be written: No space left on device" in output


def test_advice_names_the_commands_own_options(tmp_path, monkeypatch, command):
    sample = ["sample", TEACHER, *SMALL_SAMPLE, "--prompt", "a", "--output", tmp_path / "new"]
    assert "give --device cpu." in command(*sample, "--device", "cuda", status=2)
    train = arguments(tmp_path, {"training.device": "cuda"})
    assert "give training.device=cpu." in command(*train, status=2)
    monkeypatch.setattr(Decoder, "clip", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "Lower --batch-size" in command(*sample, status=2)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("typed", "limit"),
    [
        ("sample --frames 100001", "4096"),
        ("sample --prompt-length 1000000000", "32768"),
        ("sample --samples-per-prompt 1000000000", "1,000,000"),
        ("sample --frames 999 --height 1024 --width 1024", "2,097,152 codes"),
        ("train distill.target_samples=1000000000", "1,000,000"),
        ("train distill.height=100000", "8,192"),
        ("train evaluation.samples_per_prompt=1000000000", "1,000,000"),
    ],
)
def test_a_size_past_its_limit_is_refused(typed, limit, tmp_path, command):
    name, *size = typed.split()
    rest = (
        [TEACHER, "--prompt", "a", "--output", tmp_path]
        if name == "sample"
        else arguments(tmp_path)
    )
    assert limit in command(name, *rest, *size, status=2)
