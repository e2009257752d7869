"""The commands and Python examples of the README and the tutorials run, on a tiny teacher.

A command runs as it is written, with settings added that shrink it. Folders named like the hub's
ids stand in for the downloads. For `--gpus 8`, the first tutorial gets two real ones.
The other pages get this process: ranks are slow to start, and each recipe's own tests have them.
"""

import csv
import json
import multiprocessing.forkserver
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import av
import huggingface_hub.constants
import numpy as np
import pytest
import torch

from tests.clips.support import CPU, VIDEO_TEACHER, demo_grid, write_video
from tests.gpu.check import TRIAL
from tests.training.conftest import command  # noqa: F401
from tests.training.ranks import Ranks
from tests.training.support import ROOT, metrics, student
from trainer.models.ursa import URSA
from trainer.models.ursa.decoders import DecoderFolder
from trainer.pipeline import URSAPipeline
from trainer.recipes.ursa.toys import shapes

README, TUTORIAL, OWN_CLIPS = PAGES = "README.md", "docs/tutorial.md", "docs/tutorial-own-clips.md"

_BUILDS = "CI runs it to make the environment of these tests"
_DOWNLOADS = "It needs the network; `lay_out_downloads` stands in"
_URSA_ENVIRONMENT = "URSA's package comes over the network and needs CUDA; a mock stands in"
NOT_RUN = {
    "make setup": _BUILDS,
    "source .venv/bin/activate": "The tests run in that environment",
    "make test": "It runs the tests",
    "make gpu-check": "It needs a GPU; `make check-wheel` rehearses it",
    "hf download BAAI/URSA-1.7B-FSQ320": _DOWNLOADS,
    "hf download Koala-36M/Koala-36M-v1 --repo-type dataset --local-dir data/Koala-36M-v1": (
        _DOWNLOADS
    ),
    "git clone https://github.com/Vchitect/VBench": _DOWNLOADS,
    "git clone https://github.com/baaivision/URSA": _URSA_ENVIRONMENT,
    "git -C URSA checkout 29284bb": _URSA_ENVIRONMENT,
    "python -m venv ursa-env": _URSA_ENVIRONMENT,
    "ursa-env/bin/pip install ./URSA torch accelerate einops "
    "diffusers==0.35.2 transformers==4.57.1": _URSA_ENVIRONMENT,
}

_PROMPT_LENGTH = 16
_STAGES = {
    "distill.target_samples": 4,
    "distill.target_steps": 2,
    "distill.pairing_steps": 1,
    "distill.teacher_steps": 2,
    "distill.pool_steps": 3,
    "training.max_train_steps": 3,
    "experiment.log_every": 1,
}
_FEW_UPDATES = {
    "training.mixed_precision": "no",
    "training.gradient_accumulation_steps": 1,
    "lr_scheduler.params.warmup_steps": 0,
    "evaluation.every": 1,
}
_TINY_CLIPS = {
    "distill.num_frames": 3,
    "distill.height": 32,
    "distill.width": 32,
    "distill.max_prompt_length": _PROMPT_LENGTH,
    "training.mixed_precision": "no",
    "training.compile": "false",
}
# By config, or by the name of a run that needs less.
SHRUNK = {
    "video_demo": _STAGES
    | {
        "distill.batch_size_per_gpu": 2,
        "evaluation": "{samples_per_prompt: 2, every: 1, holdout: 8}",
    },
    "trial": _TINY_CLIPS | {"distill.teacher_steps": 2, "distill.pool_steps": 3},
    "ursa_1.7b_video_1step": _TINY_CLIPS | _STAGES | {"evaluation.holdout": 2},
    "ursa_1.7b_video_finetune": _FEW_UPDATES
    | {
        "denoise.max_prompt_length": _PROMPT_LENGTH,
        "training.max_train_steps": 6,
        "optimizer.params.lr": 3e-4,
        "evaluation.holdout": 3,
    },
    "ursa_1.7b_video_preference": _FEW_UPDATES
    | {
        "preference.max_prompt_length": _PROMPT_LENGTH,
        "training.max_train_steps": 2,
        "evaluation.holdout": 1,
    },
}

TEACHER = Path("BAAI/URSA-1.7B-FSQ320")
CAPTIONS = [subject.caption for subject in shapes.SUBJECTS[::4]]
VBENCH_PROMPTS = ["In a still frame, a stop sign", "A kite over a harbour."]
CLIP_SHAPE = (3, 32, 32, 3)


def blocks(page):
    """The language and text of each fenced block."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```$", text, re.MULTILINE | re.DOTALL)


def commands(block):
    """Each as its words."""
    for line in block.replace("\\\n", " ").splitlines():
        for part in line.split(" && "):
            if words := shlex.split(part, comments=True):
                yield words


def typed_in(*pages):
    shell = (text for page in pages for language, text in blocks(page) if language == "sh")
    return [words for text in shell for words in commands(text)]


def kind_of(words):
    match words:
        case _ if " ".join(words) in NOT_RUN:
            return "not run"
        case ["python", "-m", "trainer", "--gpus", *_]:
            return "ranks"
        case ["python" | ".venv/bin/python", "-m", "trainer", *_]:
            return "trainer"
        case ["python", script, *_] if script.startswith("benchmarks/"):
            return "script"
        case ["printf", *_, ">", _]:
            return "shell"
    pytest.fail(f"Teach `follow` to run this, or give NOT_RUN a reason: {shlex.join(words)}")


def shrunk(arguments):
    given = dict(word.split("=", 1) for word in arguments if "=" in word)
    if arguments and "config" not in given:
        return arguments
    config = given.get("config", "video_demo")
    changes = SHRUNK.get(given.get("experiment.name")) or SHRUNK[config]
    return [*arguments, *(f"{key}={value}" for key, value in changes.items())]


def stay_offline():
    huggingface_hub.constants.HF_HUB_OFFLINE = True


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def lay_out_downloads():
    shutil.copytree(VIDEO_TEACHER, TEACHER)
    for number in (1, 2):
        rows = [["id", "['0:00:01.000', '0:00:05.000']", text] for text in CAPTIONS[number::2]]
        table = Path(f"data/Koala-36M-v1/Koala_36M_{number}.csv")
        write_table(table, [["videoID", "timestamp", "caption"], *rows])
    table.with_name("README.md").write_text("# Koala-36M\n")
    rewritten = Path("VBench/prompts/augmented_prompts/gpt_enhanced_prompts")
    rewritten.mkdir(parents=True)
    (rewritten / "all_dimension_longer.txt").write_text("\r\n".join(CAPTIONS[:2]))
    Path("VBench/prompts/all_dimension.txt").write_text("\n".join(VBENCH_PROMPTS))


@pytest.fixture
def follow(tmp_path, monkeypatch, command):  # noqa: F811
    """Does what a page says, in an empty folder. Returns the variables of each Python example."""
    multiprocessing.forkserver.ensure_running()  # It finds `tests` only from the checkout's root.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENSTREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    move = URSAPipeline.to
    monkeypatch.setattr(URSAPipeline, "to", lambda pipe, _: move(pipe, "cpu"))
    lay_out_downloads()

    def run(words, ranks):
        match kind_of(words):
            case "trainer":
                command(*shrunk(words[3:]))
            case "ranks":
                arguments = shrunk(words[5:])
                if ranks > 1:
                    Ranks(arguments, ranks, stay_offline).succeed()
                else:
                    command(*arguments)
            case "script":
                monkeypatch.setattr(sys, "argv", words[1:])
                runpy.run_path(str(ROOT / words[1]), run_name="__main__")
            case "shell":
                subprocess.run(["bash", "-c", shlex.join(words).replace("'>'", ">")], check=True)

    def follow(page, ranks=1):
        examples = []
        for language, text in blocks(page):
            if language == "sh":
                for words in commands(text):
                    run(words, ranks)
            elif language == "python":
                examples.append({})
                exec(compile(text, page, "exec"), examples[-1])
        return examples

    return follow


def frames(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def test_every_command_is_run_or_has_a_reason_not_to_be():
    languages = {language for page in PAGES for language, _ in blocks(page)}
    assert languages <= {"sh", "python", "csv", "text"}
    left_out = {" ".join(words) for words in typed_in(*PAGES) if kind_of(words) == "not run"}
    assert left_out == set(NOT_RUN)


def test_the_gpu_check_runs_the_tutorials_trial():
    trial = next(words[3:] for words in typed_in(TUTORIAL) if "experiment.name=trial" in words)
    own = {"experiment.name=trial", "distill.prompt_source=prompts.txt"}
    assert set(trial) - set(TRIAL.split()) == own


def test_the_tutorial_quotes_what_plan_says(command, tmp_path):  # noqa: F811
    typed = typed_in(TUTORIAL)
    trial = next(words[3:] for words in typed if "experiment.name=trial" in words)
    whole = next(words[4:] for words in typed if "plan" in words)
    absent = f"distill.teacher_ckpt={tmp_path / TEACHER}"  # So `plan` assumes the real sizes.
    said = [command("plan", *run, absent, "--json") for run in ([*trial, "--gpus=1"], whole)]
    plans = [json.JSONDecoder().raw_decode(text)[0] for text in said]
    for title, key, digits in [
        ("Memory per GPU, GiB", "peak_gib", 0),
        ("Disk, GB", "disk_gb", 0),
        ("Hours on H100s", "hours", 1),
    ]:
        row = " | ".join([title, *(f"{plan[key]:.{digits}f}" for plan in plans)])
        assert f"| {row} |" in (ROOT / TUTORIAL).read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_readme(follow):
    follow(README)
    assert Path("experiments/video_demo/samples/comparison.gif").exists()


@pytest.mark.slow
def test_from_nothing_to_a_student(follow, monkeypatch):
    theirs = Mock()
    monkeypatch.setitem(sys.modules, "diffnext.pipelines", SimpleNamespace(URSAPipeline=theirs))
    in_ours, _ = follow(TUTORIAL, ranks=2)

    for named in ("experiments/trial/samples/versus-teacher-000006.gif", "reports/demo/index.html"):
        assert Path(named).exists()

    videos = list(Path("vbench_videos").iterdir())
    wanted = {f"{prompt}-{number}.mp4" for prompt in VBENCH_PROMPTS for number in range(5)}
    assert {path.name for path in videos} == wanted
    made = [frames(path) for path in videos]
    assert {clip.shape for clip in made} == {CLIP_SHAPE}
    assert len({clip.tobytes() for clip in made}) == len(wanted)

    assert in_ours["frames"].shape == (1, *CLIP_SHAPE)
    asked = theirs.from_pretrained.return_value.to.return_value.call_args.kwargs
    assert asked["prompt"].startswith("motion=9.0, ")
    assert (asked["num_inference_steps"], asked["guidance_scale"]) == (1, 1)


@pytest.mark.slow
def test_from_own_clips_to_a_student(follow):
    decoder = DecoderFolder(VIDEO_TEACHER / "vae").load(CPU)

    def write_clip(path, number):
        """Upside down and backwards, so that the teacher has something to learn."""
        clip = decoder.clip(demo_grid(number).flip(0, 1))
        write_video(Path(path), list(clip.repeat(2, axis=0)))  # 12 of its 25 a second are taken.

    for number, caption in enumerate(CAPTIONS):
        write_clip(f"my_clips/{number}.mp4", 4 * number)
        Path(f"my_clips/{number}.txt").write_text(caption)
    (pairs,) = (text for language, text in blocks(OWN_CLIPS) if language == "csv")
    Path("pairs.csv").write_text(pairs)
    for number, path in enumerate(re.findall(r"[^,]+\.mp4", pairs)):
        write_clip(path, number)

    follow(OWN_CLIPS)

    tuning = metrics(Path("experiments/ursa_1.7b_video_finetune"))
    assert tuning[-1]["eval/loss"] < tuning[0]["eval/loss"]
    preferring = metrics(Path("experiments/ursa_1.7b_video_preference"))
    assert {"eval/accuracy", "eval/winner_drift"} <= preferring[-1].keys()

    # Each model starts from the one before it, so the student is nearest to the last.
    name, weights = "model.layers.0.mlp.up_proj.weight", student(Path("experiments/my_student"))
    preferred, tuned, shipped = (
        (weights[name] - URSA.from_pretrained(Path(model)).state_dict()[name]).norm()
        for model in ("preferred_teacher", "tuned_teacher", TEACHER)
    )
    assert 0 < preferred < tuned < shipped
    (sample,) = Path("samples/student").glob("*.mp4")
    assert frames(sample).shape == CLIP_SHAPE
