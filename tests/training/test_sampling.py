"""`sample` over ranks and from given frames, its warnings, and the Python pipeline."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.training.ranks import Ranks
from tests.training.support import DATA, PROMPTS, TEACHER, assert_identical
from trainer.compute.draws import Draws
from trainer.config.load import PACKAGE
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.media import write_clip
from trainer.models.ursa import URSA
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.pipeline import URSAPipeline

SHAPES = PACKAGE / "demo/video_teacher"
CPU = torch.device("cpu")
TEXTS = ["a red fox", "a fox runs", "snow"]
TYPED = [f"--prompt={text}" for text in TEXTS]
SMALL = {"num_inference_steps": 3, "height": 16, "width": 24, "max_prompt_length": 8}


def strips(folder):
    return [np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))]


def as_strips(output):
    return [np.hstack(clip) for clip in output.frames]


@pytest.fixture(scope="module")
def video_teacher(tmp_path_factory):
    """A random transformer for the golden video tokenizer that has an encoder."""
    folder = tmp_path_factory.mktemp("video") / "teacher"
    shutil.copytree(TEACHER, folder, ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(DATA / "ursa-media/cosmos_vae", folder / "vae")
    config = URSACheckpoint(TEACHER, CPU).config
    config = dataclasses.replace(
        config, lm_head_size=64000, vocab_size=64000 + config.lm_vocab_size
    )
    write_json(folder / "transformer/config.json", dataclasses.asdict(config))
    generator = torch.Generator().manual_seed(0)
    shapes = {name: weight.shape for name, weight in URSA(config).state_dict().items()}
    weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(weights, folder / "transformer/diffusion_pytorch_model.safetensors")
    codebook = torch.randn(64000, 6, generator=generator)
    torch.save({"path.emb": codebook}, folder / "scheduler/scheduler_model.pth")
    return folder


@pytest.fixture
def inputs(monkeypatch):
    """The codes that each of the sampler's predictions is made from."""
    seen, predict = [], Sampler._predict
    monkeypatch.setattr(Sampler, "_predict", lambda *a: seen.append(a[2]) or predict(*a))
    return seen


def test_samples_depend_on_neither_ranks_nor_batches_and_match_the_pipeline(baseline, tmp_path):
    (tmp_path / "0006.json").write_text("{}")
    options = [*TYPED, "--format=png", "--seed=3", "--samples-per-prompt=3", "--batch-size=2"]
    Ranks(["sample", baseline, *options, f"--output={tmp_path}"], 2).succeed()
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == [
        f"{n:04d}" for n in range(7, 16)
    ]
    made = json.loads((tmp_path / "0012.json").read_text())
    assert (made["prompt"], made["index"], made["sample"]) == (TEXTS[1], 1, 2)

    pipeline = URSAPipeline.from_pretrained(baseline).to("cpu")
    output = pipeline(TEXTS, seed=3, samples_per_prompt=3)
    assert np.array_equal(strips(tmp_path), as_strips(output))
    following = pipeline(TEXTS, seed=4).codes
    assert len(torch.cat([output.codes, following]).unique(dim=0)) == 12


def test_a_prompts_first_sample_has_the_noise_of_its_place():
    teacher = URSACheckpoint(SHAPES, CPU)
    record = dataclasses.replace(teacher.sampling, num_inference_steps=3)
    ids = teacher.tokenizer.encode(TEXTS, record.max_prompt_length)
    wanted = Sampler.of(teacher, teacher.load(), record).sample(ids, Draws(5, 0, range(3)))
    pipeline = URSAPipeline.from_pretrained(SHAPES)
    output = pipeline(TEXTS, num_inference_steps=3, seed=5, samples_per_prompt=2)
    assert_identical(output.codes[::2], wanted)


def test_an_image_replaces_the_first_frames_noise_and_is_never_put_back(
    video_teacher, tmp_path, inputs, command
):
    picture = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    wanted = URSACheckpoint(video_teacher, CPU).decoder.load_encoder(CPU).codes(picture[None])
    pipeline = URSAPipeline.from_pretrained(video_teacher)
    pipeline("a fox", num_frames=9, **SMALL)
    output = pipeline("a fox", image=picture, num_frames=9, **SMALL)
    noise, _, first, last = inputs
    assert_identical(first[0, :1], wanted.long())
    assert_identical(first[:, 1:], noise[:, 1:])
    assert not torch.equal(last[:, 0], first[:, 0])

    turned = Image.fromarray(np.rot90(picture))
    turned.getexif()[0x0112] = 6  # As a phone notes that it was held upright.
    assert_identical(pipeline("a fox", image=turned, num_frames=9, **SMALL).codes, output.codes)

    Image.fromarray(picture).save(tmp_path / "start.bmp")
    options = ["--steps=3", "--frames=9", "--height=16", "--width=24", "--prompt-length=8"]
    options += [f"--image={tmp_path / 'start.bmp'}", "--format=png", f"--output={tmp_path}"]
    assert "warning" not in command("sample", video_teacher, "--prompt=a fox", *options)
    assert np.array_equal(strips(tmp_path), as_strips(output))


def test_a_video_is_continued_from_its_last_13_frames_at_an_unshifted_time(video_teacher, inputs):
    clip = np.random.default_rng(0).integers(256, size=(20, 16, 24, 3), dtype=np.uint8)
    teacher = URSACheckpoint(video_teacher, CPU)
    assert teacher.path.shifted(0.1) != 0.1
    clean = teacher.decoder.load_encoder(CPU).codes(clip[-13:]).long()[None]
    pipeline = URSAPipeline.from_pretrained(video_teacher)
    for noise, time in [(0, None), (None, 0.9), (0.6, 0.4)]:
        inputs.clear()
        output = pipeline("a fox", video=clip, cond_noise_scale=noise, num_frames=21, **SMALL)
        key = Draws(0, 0, range(1)).key("given frames")
        wanted = teacher.path.corrupt(clean, np.array([time]), key) if time else clean
        assert_identical(inputs[0][:, :4], wanted)
    assert not torch.equal(wanted, clean)
    assert output.frames.shape == (1, 21, 16, 24, 3)


def test_another_models_encoder_is_refused(video_teacher, tmp_path):
    folder = shutil.copytree(TEACHER, tmp_path / "model", ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(video_teacher / "vae", folder / "vae")
    with pytest.raises(UserError, match="the transformer knows only 64"):
        URSAPipeline.from_pretrained(folder)("a", image=Image.new("RGB", (9, 9)), **SMALL)


def test_a_video_file_is_continued_from_its_end(tmp_path, inputs):
    pipeline = URSAPipeline.from_pretrained(SHAPES)
    output = pipeline(["red square right", "blue cross left"], num_inference_steps=10)
    write_clip(tmp_path / "two.gif", np.concatenate(output.frames), fps=10)
    inputs.clear()
    pipeline("red", video=tmp_path / "two.gif", cond_noise_scale=0, num_inference_steps=1)
    decoder = URSACheckpoint(SHAPES, CPU).decoder.load(CPU)
    assert not np.array_equal(output.frames[0, :2], output.frames[1, 1:])
    assert np.array_equal(decoder.clip(inputs[0][0, :2]), output.frames[1, 1:])


def test_a_few_step_student_sees_the_given_frames_at_every_step(inputs):
    teacher = URSACheckpoint(SHAPES, CPU)
    record = dataclasses.replace(teacher.sampling, num_inference_steps=3, times=[0, 0.1, 0.2])
    given, ids = torch.arange(16).view(1, 1, 4, 4), teacher.tokenizer.encode(TEXTS, 5)
    Sampler.of(teacher, teacher.load(), record).sample(ids, Draws(0, 0, range(3)), given)
    assert [bool((codes[:, :1] == given).all()) for codes in inputs] == [True] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": "absent.png"}, "absent.png: there is no such file"),
        ({"image": PROMPTS}, "cannot be read"),
        ({"image": np.zeros((16, 24, 3))}, "not float64"),
        ({"image": "a.png", "video": "a.mp4"}, "not both"),
        ({"image": "a.png", "num_frames": 1}, "none left to make"),
        ({"video": "a.mp4", "video_frames": 4}, "1 more than a multiple of 4"),
        ({"video": np.zeros((5, 16, 24, 3), np.uint8)}, "has 5 frames"),
        ({"cond_noise_scale": 0.1}, "without --image or --video"),
        ({"video": Image.new("RGB", (24, 16))}, "as image="),
        ({"negative_prompt": ["a", "b"]}, "one text"),
        ({"video_frames": 5}, "without --video"),
        ({"samples_per_prompt": 0}, "at least 1"),
        ({"guidance_scale": float("nan")}, "at least 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistaken_call_is_refused(options, message, video_teacher):
    with pytest.raises(UserError, match=message):
        URSAPipeline.from_pretrained(video_teacher)("a fox", **SMALL | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative_prompt": "blurry"}, "trained with the negative prompt ''"),
        ({"width": 8}, "trained at the size 2×4×6, not 2×4×8"),
        ({"max_prompt_length": 9}, "trained for --prompt-length 8, not 9"),
        ({"prompt": ["a fox", "a fox " * 9]}, "1 of the prompts, first number 2, lose their end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_student_warns_outside_its_training(options, message, baseline, said):
    pipeline = URSAPipeline.from_pretrained(baseline)
    pipeline("a fox")
    assert "WARNING" not in said()
    pipeline(**{"prompt": "a fox"} | options)
    assert message in said()
    assert said().count("WARNING") == 1


@pytest.mark.parametrize(
    ("given_frames", "options", "message"),
    [
        (0, {"image": Image.new("LA", (9, 9))}, "not trained to start from given frames"),
        (1, {}, "from 1 given latent frame, as --image provides, and gets 0"),
        (1, {"video": np.zeros((5, 9, 9, 3), np.uint8)}, None),
    ],
    ids=["untrained", "none", "right"],
)
def test_a_student_warns_of_other_given_frames(given_frames, options, message, tmp_path, said):
    folder = shutil.copytree(SHAPES, tmp_path / "student")
    changes = {"num_inference_steps": 1, "student_mode": "guided", "given_frames": given_frames}
    dataclasses.replace(URSACheckpoint(folder, CPU).sampling, **changes).write(folder)
    URSAPipeline.from_pretrained(folder)("red", **options)
    assert message in said() if message else "WARNING" not in said()


def test_a_prompt_keeps_its_own_motion_prefix(said):
    pipeline = URSAPipeline.from_pretrained(TEACHER)
    options = SMALL | {"num_frames": 2, "height": 4, "width": 6, "max_prompt_length": 32}
    wanted = pipeline("a fox", motion_score=2, **options).codes
    assert "WARNING" not in said()
    assert_identical(pipeline("motion=2.0, a fox", motion_score=9, **options).codes, wanted)
    assert "already have a motion prefix" in said()


def test_corrected_jumps_reach_the_teachers_sampler_and_its_record(tmp_path, command, baseline):
    typed = ["--prompt=a red ring moving left", "--format=png", "--steps=4", "--corrected-jumps"]
    command("sample", SHAPES, *typed, f"--output={tmp_path}")
    assert json.loads((tmp_path / "0000.json").read_text())["corrected_jumps"]
    pipe = URSAPipeline.from_pretrained(SHAPES)
    plain, corrected = (
        as_strips(pipe("a red ring moving left", num_inference_steps=4, corrected_jumps=choice))
        for choice in (False, True)
    )
    np.testing.assert_array_equal(strips(tmp_path), corrected)
    assert not np.array_equal(plain, corrected)
    refusal = command("sample", baseline, "--prompt=a fox", "--corrected-jumps", status=2)
    assert "--corrected-jumps" in refusal
