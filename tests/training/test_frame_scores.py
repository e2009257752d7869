"""Scores of decoded frames, on a pretrained image model."""

import json
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import Dinov2Config, Dinov2Model

from tests.training.support import PROMPTS, TEACHER, run
from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.sampler import Sampler

DINO = "facebook/dinov2-small"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dino():
    try:
        return Dinov2Model.from_pretrained(
            snapshot_download(DINO, allow_patterns=["*.json", "*.safetensors"])
        )
    except OSError as error:
        pytest.skip(f"{DINO} cannot be downloaded: {error}")


@torch.no_grad()
def features(dino, frame):
    """DINOv2's published preprocessing, for a frame of 4 × 6 pixels, and its class token."""
    picture = Image.fromarray(frame).resize((384, 256), Image.BICUBIC).crop((80, 16, 304, 240))
    pixels = (np.asarray(picture) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    hidden = dino(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state
    return hidden[0, 0].double().numpy()


def frechet(first, second):
    a, b = np.cov(first.T), np.cov(second.T)
    roots = np.sqrt(np.sort(np.linalg.eigvals(a @ b).real)[::-1][: len(first) - 1].clip(0))
    return ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(a + b) - 2 * roots.sum()


def test_eval_scores_the_frames_with_dinov2(dino, tmp_path, baseline, command):
    folder = shutil.copytree(baseline, tmp_path / "run")
    (tmp_path / "fox.txt").write_text("fox\n")
    options = f"data: {tmp_path / 'fox.txt'}, teacher_steps: 3, image_model: {DINO}"
    command("eval", folder, f"evaluation={{{options}}}")
    scores = json.loads((folder / "eval.json").read_text())

    model = URSACheckpoint(TEACHER, CPU, weights=folder / "checkpoints/final/student.pt")
    sampler, decoder = Sampler.of(model, model.load(), model.sampling), model.decoder.load(CPU)
    ours = sampler.sample(model.tokenizer.encode(["fox"] * 2, 8), Draws(42, 0, range(2)))
    (kept,) = folder.glob("evaluations/teacher-*/reference.safetensors")
    ours, theirs = (
        np.array([features(dino, frame) for grid in grids for frame in decoder.clip(grid)])
        for grids in (ours, load_file(kept)["codes"].long())
    )
    assert scores["frame_frechet"]["student_1_step"] == pytest.approx(
        frechet(ours, theirs), rel=1e-3
    )
    unit = ours / np.linalg.norm(ours, axis=1, keepdims=True)
    consistency = (unit[0] @ unit[1] + unit[2] @ unit[3]) / 2
    assert scores["frame_consistency"]["student_1_step"] == pytest.approx(consistency, rel=1e-4)
    assert scores["image_model"] == DINO


def test_a_model_that_cannot_score_is_refused_before_training(tmp_path):
    model = tmp_path / "model"
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    Dinov2Model(config).save_pretrained(model)
    changes = {"evaluation.image_model": model, "evaluation.data": PROMPTS}
    with pytest.raises(UserError, match="does not load as an image model"):
        run(tmp_path / "run", changes)

    (model / "preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    weights = load_file(model / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(UserError, match=r"no weights for layernorm\.weight"):
        run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()
