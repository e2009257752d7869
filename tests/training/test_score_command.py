"""`score`, from a folder of samples to the pairs that preference tuning learns from."""

import json
import os
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
from transformers import Dinov2Config, Dinov2Model

from tests.training.image_text import CAPTIONS, VIDEO_TEACHER, match_by_logits, write_tiny_siglip
from tests.training.ranks import Ranks
from trainer.io.media import write_clip

PLUGIN = '''
import os

from trainer.api import Clip, Scorer


class LastFrame(Scorer):
    """Scores a clip by the brightness of its last frame, and notes each call."""

    def to(self, device):
        self.device = device

    def score(self, clip: Clip, prompt: str) -> float:
        with open(os.environ["CALLS"], "a") as calls:
            print(self.device, *clip.shape, ascii(prompt), file=calls)
        return float("nan") if prompt == os.environ.get("FAIL_ON") else clip[-1].mean()
'''


def find_the_installed_scorer():
    sys.path.append(os.environ["SCORER_SITE"])


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Installs scorers as pip would. Gives the calls that they got since it was last asked."""
    record, noted = tmp_path / "site/example-1.dist-info", tmp_path / "calls.txt"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: example\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[trainer.scorers]\nlast = last_frame:LastFrame\nabsent = last_frame:Absent\n"
        "unfit = builtins:object\n"
    )
    (record.parent / "last_frame.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(record.parent)
    monkeypatch.setenv("SCORER_SITE", str(record.parent))
    monkeypatch.setenv("CALLS", str(noted))
    noted.touch()

    def take():
        lines = noted.read_text().splitlines()
        noted.write_text("")
        return lines

    return take


def add_sample(path, prompt, levels=(10, 10, 200)):
    clip = np.array(levels, np.uint8).reshape(-1, 1, 1, 1) * np.ones((32, 32, 3), np.uint8)
    write_clip(path, clip, 5)
    record = {"prompt": prompt, "num_frames": len(levels), "height": 32, "width": 32}
    path.with_suffix(".json").write_text(json.dumps(record))
    return clip


@pytest.fixture
def samples(tmp_path):
    for number, suffix in enumerate(["mp4", "gif", "png"]):
        add_sample(tmp_path / f"samples/000{number}.{suffix}", suffix, (10, 10, 100 + 10 * number))
    return tmp_path / "samples"


def rows(table):
    return [json.loads(line) for line in table.read_bytes().splitlines()]


def test_sample_score_encode_and_tune_in_a_row(tmp_path, command):
    model, samples, pairs = write_tiny_siglip(tmp_path / "m"), tmp_path / "s", tmp_path / "pairs"
    prompts = [word for text in CAPTIONS[:2] for word in ("--prompt", text)]
    command(
        "sample",
        VIDEO_TEACHER,
        *prompts,
        "--samples-per-prompt=3",
        "--steps=4",
        "--motion=9",
        "--output",
        samples,
    )
    command("score", samples, "--model", model)
    table = samples / "scores.jsonl"
    command("data", "encode", table, "--score=score", "--model", VIDEO_TEACHER, "--output", pairs)
    command(
        "config=preference_demo", f"preference.data={pairs}", "preference.batch_size_per_gpu=2",
        "evaluation.holdout=0", "evaluation.every=0", "training.max_train_steps=1",
        f"experiment.output_dir={tmp_path / 'run'}",
    )  # fmt: skip

    encoded = pq.read_table(list(pairs.glob("*.parquet"))).to_pylist()
    assert [pair["caption"] for pair in encoded] == [f"motion=9.0, {text}" for text in CAPTIONS[:2]]
    for pair in encoded:
        own = {row["path"]: row["score"] for row in rows(table) if row["prompt"] == pair["caption"]}
        assert (pair["path_win"], pair["path_lose"]) == (
            max(own, key=own.get),
            min(own, key=own.get),
        )
    assert (tmp_path / "run/checkpoints/final").exists()


def test_a_model_scores_as_its_logits_say_and_anew_once_it_changes(tmp_path, command):
    clip = add_sample(tmp_path / "0000.png", CAPTIONS[0])
    for seed in (0, 1):
        model = write_tiny_siglip(tmp_path / "model", seed)
        assert "side by side" in command("score", tmp_path, "--model", model)
        (row,) = rows(tmp_path / "scores.jsonl")
        assert row["score"] == pytest.approx(match_by_logits(model, clip, CAPTIONS[0]), abs=1e-5)


def test_an_installed_scorer_gets_the_sampled_frames_of_every_format(samples, calls, command):
    command("score", samples, "--model=last", "--device=cpu")
    assert calls() == [f"cpu 3 32 32 3 '{kind}'" for kind in ("mp4", "gif", "png")]
    scores = [row["score"] for row in rows(samples / "scores.jsonl")]
    assert scores == pytest.approx([100, 110, 120], abs=2)


def test_prompts_stay_text_in_a_table_elsewhere(tmp_path, calls, command):
    prompts = ['a "red", ring', "two\nlines\r\nand\u2028more", "=1+1", "007", "猫"]
    for number in range(2 * len(prompts)):
        add_sample(tmp_path / f"s/{number}.mp4", prompts[number // 2], [20 * number] * 3)
    table, pairs = tmp_path / "elsewhere/table.jsonl", tmp_path / "pairs"
    for _ in range(2):
        command("score", tmp_path / "s", "--model=last", "--output", table)
    command("data", "encode", table, "--score=score", "--model", VIDEO_TEACHER, "--output", pairs)
    encoded = pq.read_table(list(pairs.glob("*.parquet"))).to_pydict()
    assert encoded["caption"] == prompts
    assert encoded["path_win"] == [f"../s/{number}.mp4" for number in (1, 3, 5, 7, 9)]


def test_a_repeated_command_scores_only_what_is_new(samples, calls, command, monkeypatch):
    table = samples / "scores.jsonl"
    monkeypatch.setenv("FAIL_ON", "png")
    assert "one finite number" in command("score", samples, "--model=last", status=2)
    assert len(calls()) == 3 and not table.exists()

    monkeypatch.delenv("FAIL_ON")
    command("score", samples, "--model=last")
    assert len(calls()) == 1

    add_sample(samples / "0001.gif", "gif", (0, 0, 50))
    command("score", samples, "--model=last")
    assert len(calls()) == 1
    assert [row["score"] for row in rows(table)] == pytest.approx([100, 50, 120], abs=2)


def test_two_ranks_share_the_work_and_write_the_same_table(samples, calls, command):
    command("score", samples, "--model=last", "--output", samples / "alone.jsonl")
    alone = calls()
    ranks = Ranks(["score", samples, "--model=last"], 2, find_the_installed_scorer)
    assert ranks.wait() == [0, 0], ranks.output
    assert sorted(calls()) == sorted(alone)
    assert rows(samples / "scores.jsonl") == rows(samples / "alone.jsonl")


def test_eval_finds_an_installed_scorer(tmp_path, calls, command):
    weights = VIDEO_TEACHER / "transformer/diffusion_pytorch_model.safetensors"
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(CAPTIONS[:2]))
    command(
        "eval", VIDEO_TEACHER, "--weights", weights,
        "distill.student_steps=1", "distill.student_mode=baked", "evaluation.teacher_steps=2",
        f"evaluation.data={prompts}", "evaluation.image_model=last", "--output", tmp_path / "out",
    )  # fmt: skip
    scores = json.loads((tmp_path / "out/eval.json").read_text())
    assert "frame_frechet" not in scores and scores["prompt_match"]["teacher_many_steps"] > 1
    assert len(calls()) == 4 * len(scores["prompt_match"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"path": "0000.mp4", "prompt": "mp4", "score": 5}', "line 1 is not one that"),
        ("my notes", "line 1 is not one that"),
        ('{"path": "", "prompt": "", "score": 1, "model": "m", "fingerprint": ""}', "scores of m"),
    ],
)
def test_another_file_is_never_overwritten(samples, calls, command, content, message):
    (table := samples / "scores.jsonl").write_text(content)
    assert message in command("score", samples, "--model=last", status=2)
    assert table.read_text() == content and not calls()


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("0000.mp4", cut, "0000.mp4: it"),
        ("0001.gif", cut, "0001.gif: it"),
        ("0002.png", cut, "0002.png: it"),
        ("0000.json", cut, "0000.json, line 1: not valid JSON"),
        ("0000.mp4", os.unlink, "0000.json has no MP4, GIF or PNG"),
        ("0000.json", os.unlink, "0000.mp4 has no 0000.json"),
        ("0000.gif", lambda path: path.touch(), "both 0000.gif and 0000.mp4"),
        ("0002.json", lambda path: path.write_text('{"prompt": ""}'), "0002.json: num_frames"),
        (
            "0002.png",
            lambda path: write_clip(path, np.zeros((2, 32, 32, 3), "u1"), 1),
            "32×64, not",
        ),
    ],
)
def test_a_damaged_or_missing_file_is_named(samples, calls, command, name, damage, message):
    damage(samples / name)
    assert message in command("score", samples, "--model=last", status=2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("last_frame:LastFrame", "Installed scorers: absent, last, unfit."),
        ("absent", "absent (last_frame:Absent) does not load"),
        ("unfit", "needs the methods to(device) and score(clip, prompt)"),
    ],
)
def test_only_a_working_installed_scorer_runs(samples, calls, command, model, message):
    assert message in command("score", samples, "--model", model, status=2)


def test_a_model_that_reads_no_text_is_refused(samples, tmp_path, command):
    model = tmp_path / "model"
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    Dinov2Model(config).save_pretrained(model)
    (model / "preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    assert "reads no text" in command("score", samples, "--model", model, status=2)
