"""Prompt match, by an image-text model."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from scipy.stats import sem

from tests.training.image_text import (
    CAPTIONS,
    TOKENS,
    VIDEO_TEACHER,
    match_by_logits,
    write_tiny_siglip,
)
from tests.training.support import TEACHER
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.image_model import ImageModel
from trainer.models.scorer import Assessor
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring.frames import FrameJudge

SIGLIP = "google/siglip-base-patch16-224"
CPU = torch.device("cpu")


@pytest.fixture
def tiny(tmp_path):
    return write_tiny_siglip(tmp_path / "siglip")


def test_each_clip_is_matched_with_its_own_prompt_less_the_motion(tiny):
    teacher, prompts = URSACheckpoint(VIDEO_TEACHER, CPU), CAPTIONS[:3]
    reference, codes = torch.randint(300, (2, 6, 3, 4, 4))
    judge = FrameJudge(Assessor(str(tiny)), teacher, World())
    (scores,) = judge.scores([f"motion=9.0, {text}" for text in prompts], reference, [codes])

    decode = teacher.decoder.load(CPU).clip
    by_prompt = [
        np.mean([match_by_logits(tiny, decode(grid), prompt) for grid in grids])
        for prompt, grids in zip(prompts, codes.split(2), strict=True)
    ]
    assert scores["prompt_match"] == pytest.approx(np.mean(by_prompt), abs=1e-5)
    assert scores["prompt_match_error"] == pytest.approx(sem(by_prompt), abs=1e-5)
    (one_picture,) = judge.scores(prompts[:1], reference[:2, :1], [codes[:2, :1]])
    assert one_picture.keys() == {"frame_frechet", "prompt_match"}


def test_eval_reports_the_match_of_student_and_teacher(tiny, tmp_path, baseline, command):
    folder = shutil.copytree(baseline, tmp_path / "run")
    (tmp_path / "prompts.txt").write_text("red\nblue\n")
    options = f"data: {tmp_path / 'prompts.txt'}, teacher_steps: 2, image_model: {tiny}"
    command("eval", folder, f"evaluation={{{options}}}")
    scores = json.loads((folder / "eval.json").read_text())

    model = URSACheckpoint(TEACHER, CPU, weights=folder / "checkpoints/final/student.pt")
    sampler, decoder = Sampler.of(model, model.load(), model.sampling), model.decoder.load(CPU)

    def match(prompts):
        grids = sampler.sample(model.tokenizer.encode(prompts, 8), Draws(42, 0, range(4)))
        clips = zip(map(decoder.clip, grids), prompts, strict=True)
        return pytest.approx(np.mean([match_by_logits(tiny, *clip) for clip in clips]), abs=1e-5)

    prompts = ["red", "red", "blue", "blue"]
    # The evaluation shuffles its prompts.
    assert scores["prompt_match"]["student_1_step"] in (match(prompts), match(prompts[::-1]))
    assert scores["prompt_match_error"]["teacher_many_steps"] > 0


def test_long_prompts_are_matched_by_their_start_with_one_warning(tiny, monkeypatch):
    monkeypatch.setattr(log, "warning", (warnings := []).append)
    assessor, clip = Assessor(str(tiny)), np.full((1, 8, 8, 3), 90, np.uint8)
    start = " ".join(["red"] * TOKENS)
    assessor.assess(clip, start)
    assert not warnings
    scores = [assessor.assess(clip, f"{start} {end}").score for end in ("ring", "cross")]
    assert scores == pytest.approx([match_by_logits(tiny, clip, start)] * 2, abs=1e-5)
    assert len(warnings) == 1 and f"reads {TOKENS} tokens" in warnings[0]


@pytest.mark.parametrize("kind", ["SiglipTokenizer", "CLIPTokenizer"])
def test_a_model_without_its_vocabulary_is_refused(tiny, kind):
    (tiny / "tokenizer.json").unlink()
    (tiny / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    with pytest.raises(
        UserError, match=r"cannot compare a picture with a text" + ".*missing" * ("CLIP" in kind)
    ):
        Assessor(str(tiny))


@pytest.mark.slow
def test_siglip_agrees_with_its_logits_and_prefers_the_right_prompts():
    try:
        folder = snapshot_download(SIGLIP, allow_patterns=["*.json", "*.model", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"{SIGLIP} cannot be downloaded: {error}")
    teacher, model = URSACheckpoint(VIDEO_TEACHER, CPU), ImageModel(SIGLIP)
    sampler = Sampler.of(teacher, teacher.load(), teacher.sampling)
    grids = sampler.sample(teacher.tokenizer.encode(CAPTIONS, 5), Draws(0, 0, range(len(CAPTIONS))))
    clips = list(map(teacher.decoder.load(CPU).clip, grids))
    matches = np.array(
        [[model.match(seen, text) for text in CAPTIONS] for seen in map(model.features, clips)]
    )
    assert matches[0, 0] == pytest.approx(
        match_by_logits(folder, clips[0], CAPTIONS[0], 64), abs=1e-5
    )

    right = matches.diagonal()
    wrong = (matches.sum(1) - right) / (len(CAPTIONS) - 1)
    print(
        f"right {right.mean():.4f} ± {sem(right):.4f}, wrong {wrong.mean():.4f} ± {sem(wrong):.4f}"
    )
    assert right.mean() - wrong.mean() > 3 * np.hypot(sem(right), sem(wrong))
