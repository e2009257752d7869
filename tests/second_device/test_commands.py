"""The `data` commands, given frames, the demos and the pipeline, against the CPU's results."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from tests.clips.support import VIDEO_TEACHER, noise, write_video
from tests.second_device import child, device
from tests.second_device.test_recipes import in_two_steps, teacher
from tests.training.support import arguments
from tests.training.test_sampling import video_teacher  # noqa: F401
from tests.tts.support import SMALL as SMALL_TTS
from tests.tts.test_commands import write_sound
from trainer import cli
from trainer.pipeline import URSAPipeline
from trainer.recipes.dpo.dummy import write_tiny_pipeline


def test_no_command_that_takes_a_device_is_left_out():
    (data,) = (group.typer_instance for group in cli.application().registered_groups)
    names = {c.name for c in data.registered_commands if "device" in c.callback.__annotations__}
    assert names == {"encode", "dpo", "tts"}


@pytest.fixture
def media(tmp_path):
    write_video(tmp_path / "a.mp4", noise(5, 16, 24))
    for seed, name in enumerate("bc"):
        Image.fromarray(noise(16, 24, seed=seed)).save(tmp_path / f"{name}.png")


@pytest.mark.parametrize("kind", ["cosmos", "ibq", "palette"])
def test_data_encode(kind, on_both, media, video_teacher, tmp_path):  # noqa: F811
    model = {"cosmos": video_teacher, "palette": VIDEO_TEACHER, "ibq": teacher(tmp_path)}[kind]
    (tmp_path / "clips.csv").write_text("path,caption\na.mp4,a fox\nb.png,a boat\n")
    sizes = ("--frames=5", "--frame-stride=1", "--height=16", "--width=24")
    folder = on_both(
        "data", "encode", tmp_path / "clips.csv", "--model", model, "--output=o", *sizes
    )
    assert list(folder.glob("o/*.parquet"))


def test_data_dpo(on_both, media, tmp_path):
    write_tiny_pipeline(model := tmp_path / "model")
    (table := tmp_path / "pairs.csv").write_text("prompt,img_win,img_lose\na cat,b.png,c.png\n")
    sizes = ("--height=32", "--width=32", "--prompt-length=8")
    folder = on_both("data", "dpo", table, "--model", model, "--output=pairs.parquet", *sizes)
    assert (folder / "pairs.parquet").exists()


def test_from_recordings_to_speech(on_both, codec, tmp_path):
    write_sound(sound := tmp_path / "a.wav", 0.2)
    (tmp_path / "clips.csv").write_text("audio_path,text\na.wav,One.\n")
    on_both("data", "tts", tmp_path / "clips.csv", "--output=data", "--codec", codec)
    changes = {"data_config": "data/data_config.json", "steps": 1, "model.codec": codec}
    changes |= {"experiment.sample_every": 1, "sampler.num_step": 2}
    on_both(*arguments("run", changes, SMALL_TTS))
    voice = (f"speech.reference_audio={sound}", "speech.reference_text=One.", "sampler.num_step=2")
    folder = on_both("sample", "run/checkpoints/final", "--prompt=Hi.", "--frames=5", *voice)
    assert list(folder.glob("samples/*.wav"))


@pytest.mark.parametrize(
    "given", [["--image=../b.png"], ["--video=../a.mp4", "--video-frames=5", "--fps=24"]]
)
def test_a_teacher_continues_given_frames(given, on_both, media, video_teacher):  # noqa: F811
    sizes = ("--steps=2", "--frames=9", "--height=16", "--width=24", "--prompt-length=8")
    options = (*given, *sizes, "--condition-noise=0.2", "--format=png")
    assert list(on_both("sample", video_teacher, "--prompt=a fox", *options).glob("samples/*.png"))


@contextmanager
def short_reports():
    with patch("trainer.recipes.ursa.preference.shade_report._CLIPS_PER_CAPTION", 1):
        yield


# At the demo's rates, Adam would magnify the rounding in gradients that are near zero.
SHORT_VIDEO_DEMO = """config=video_demo distill.batch_size_per_gpu=2 distill.teacher_steps=2
distill.target_samples=4 distill.pool_steps=3 distill.target_steps=1 distill.pairing_steps=1
distill.target_lr=1e-5 distill.pairing_lr=1e-5 optimizer_aux.params.lr=1e-5
optimizer_student.params.lr=1e-5 evaluation.samples_per_prompt=2 evaluation.max_prompts=2"""


@pytest.mark.parametrize(
    "demo",
    [
        SHORT_VIDEO_DEMO,
        f"{SHORT_VIDEO_DEMO} distill.image_to_video=true",
        "config=preference_demo preference.model=../model evaluation.holdout=2",
    ],
    ids=["garments", "garments from a frame", "shades"],
)
def test_a_demo_ends_with_its_report(demo, on_both, tmp_path):
    in_two_steps(shutil.copytree(VIDEO_TEACHER, tmp_path / "model"))
    short = ("experiment.output_dir=run", "training.max_train_steps=2", "experiment.sample_every=0")
    folder = on_both(*demo.split(), *short, within=short_reports)
    assert list(folder.glob("run/samples/comparison.*"))


def pipelines_result(place):
    pipeline = URSAPipeline.from_pretrained(VIDEO_TEACHER).to(place)
    output = pipeline("a red ring moving left", image=noise(32, 32), num_inference_steps=2)
    return output.codes.device.type, output.codes.tolist(), output.frames


def test_the_pipeline_moves_to_the_device():
    place, codes, frames = child.call(pipelines_result, device.NAME)
    _, wanted_codes, wanted_frames = pipelines_result("cpu")
    assert (place, codes) == (device.NAME, wanted_codes)
    np.testing.assert_array_equal(frames, wanted_frames)
