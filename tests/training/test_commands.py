"""`sample`, `export` and `eval`."""

import json
import shutil

import av
import numpy as np
import pytest
import scipy.linalg
import torch
from PIL import Image

from tests.training.ranks import Ranks
from tests.training.support import PROMPTS, TEACHER, assert_identical, run, student
from trainer.models.ursa import URSA
from trainer.models.ursa.scoring.scores import frechet_distance


def command(*arguments):
    return Ranks(arguments)


def pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_a_teacher_makes_videos_in_each_format(tmp_path, video_teacher):
    options = ["--prompt=a red fox", "--steps=3", "--frames=49", "--height=16", "--width=24"]
    options += ["--prompt-length=8", f"--output={tmp_path}"]
    for choice in ([], ["--format=gif"], ["--format=png"]):
        command("sample", video_teacher, *options, *choice).succeed()
    with av.open(tmp_path / "0000.mp4") as video:
        assert video.streams.video[0].average_rate == 12
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    assert frames.shape == (49, 16, 24, 3)
    assert Image.open(tmp_path / "0001.gif").n_frames == 49
    # MP4 keeps brightness at full resolution, but not colour.
    exact, lossy = (x.mean(-1).ravel() for x in (pixels(tmp_path / "0002.png"), np.hstack(frames)))
    assert np.corrcoef(exact, lossy)[0, 1] > 0.7


@pytest.mark.parametrize("changes", [{}, {"distill.lora_rank": 2}], ids=["full", "lora"])
def test_an_export_is_the_teachers_folder_with_the_students_weights(changes, tmp_path):
    folder, export = tmp_path / "run", tmp_path / "export"
    run(folder, changes | {"distill.negative_prompt": "blurry", "distill.motion_score": 9})
    command("export", folder, f"--output={export}").succeed()
    added = {"student.pt", "sampling.json", "README.md"}
    assert {str(name) for name in files(export) ^ files(TEACHER)} == added
    for name in files(TEACHER):
        is_weights = str(name) == "transformer/diffusion_pytorch_model.safetensors"
        assert ((export / name).read_bytes() != (TEACHER / name).read_bytes()) == is_weights
    assert_identical(dict(URSA.from_pretrained(export).state_dict()), student(folder))
    assert_identical(torch.load(export / "student.pt"), student(folder))
    assert "is not empty" in command("export", folder, f"--output={export}").refuse()

    out = tmp_path / "samples"
    for model in (folder, export):
        options = [f"--prompts={PROMPTS}", "--limit=2", "--format=png", f"--output={out}"]
        assert "This student" not in command("sample", model, *options).succeed()
    assert np.array_equal(pixels(out / "0001.png"), pixels(out / "0003.png"))
    made = json.loads((out / "0002.json").read_text())
    assert made["prompt"] == "motion=9.0, a red fox runs"
    assert (made["guidance_scale"], made["negative_prompt"]) == (3, "blurry")


def test_a_baked_student_is_not_guided_twice_without_a_warning(tmp_path):
    run(tmp_path, {"distill.student_mode": "baked", "training.max_train_steps": 1})
    sample = [
        "sample",
        tmp_path / "checkpoints/final",
        "--prompt=a fox",
        f"--output={tmp_path / 'out'}",
    ]
    assert "twice" not in command(*sample).succeed()
    assert json.loads((tmp_path / "out/0000.json").read_text())["guidance_scale"] == 1
    assert "applied twice" in command(*sample, "--guidance=7").succeed()


def test_an_earlier_step_and_the_average_can_be_exported(tmp_path):
    changes = {"training.ema_decay": 0.5, "experiment.save_every": 1}
    run(tmp_path, changes | {"training.max_train_steps": 2})
    wanted = student(tmp_path, "student_ema.pt")
    run(tmp_path, changes)
    command("export", tmp_path, "--step=2", "--ema").succeed()
    assert_identical(torch.load(tmp_path / "export/step-000002-ema/student.pt"), wanted)


def test_eval_gives_the_same_scores_on_two_ranks(tmp_path, baseline):
    folder, scores = shutil.copytree(baseline, tmp_path / "run"), []
    options = [f"evaluation.data={PROMPTS}", "evaluation.teacher_steps=4"]
    options += ["evaluation.max_prompts=3", "evaluation.samples_per_prompt=3"]
    for size in (1, 2):
        Ranks(["eval", folder, *options, f"evaluation.batch_size={size}"], size).succeed()
        scores.append(json.loads((folder / "eval.json").read_text()))
        assert scores[-1].pop("changed_settings").get("evaluation.batch_size", 1) == size
    assert scores[0] == scores[1]
    assert scores[0]["samples"] == 9
    assert set(scores[0]["frechet"]) == {"teacher_many_steps", "teacher_1_step", "student_1_step"}
    assert len(set(scores[0]["frechet"].values())) == 3


@pytest.mark.parametrize(("samples", "dimensions"), [(200, 6), (5, 9)])
def test_frechet_distance_against_the_textbook_formula(samples, dimensions):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, samples, dimensions)) @ rng.normal(size=(2, dimensions, dimensions))
    first, second = np.cov(a.T), np.cov(b.T)
    root_trace = np.sqrt(scipy.linalg.eigvals(first @ second).real.clip(0)).sum()
    wanted = ((a.mean(0) - b.mean(0)) ** 2).sum() + np.trace(first + second) - 2 * root_trace
    assert frechet_distance(torch.tensor(a), torch.tensor(b)) == pytest.approx(wanted, rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["config=absent.yaml"], "nor a shipped config"),
        (["training.sed=1"], "Did you mean training.seed?"),
        (["smaple"], "No such command"),
        (["sample", "RUN"], "give --prompt"),
        (["sample", "RUN", "--prompt=a", "--ema"], "has no EMA"),
        (["sample", TEACHER, "--prompt=a", "--step=1"], "apply to a run's folder"),
        (["export", TEACHER], "is not a run's folder"),
        (["export", "RUN", "distill.teacher_cfg_scale=2"], "teacher_cfg_scale was 3.0"),
        (["eval", "RUN", "--step=9"], "no checkpoint of step 9"),
        (["plan", "training.seed=1"], "config=FILE"),
    ],
    ids=str,
)
def test_a_mistake_exits_with_status_2(arguments, message, baseline):
    arguments = [baseline if argument == "RUN" else argument for argument in arguments]
    assert message in command(*arguments).refuse()
