"""The moving shapes, and the judge that reads it from pixels."""

import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.training.support import ROOT
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.ursa.toys import shapes
from trainer.recipes.ursa.toys.shapes import read_clip

DEMO = ROOT / "python/trainer/demo"


@pytest.fixture(scope="module")
def teacher():
    return URSACheckpoint(DEMO / "video_teacher", torch.device("cpu"))


@pytest.fixture(scope="module")
def clips(teacher):
    random, decoder = np.random.default_rng(0), teacher.decoder.load(teacher.device)
    return {subject: decoder.clip(shapes.draw_clip(subject, random)) for subject in shapes.SUBJECTS}


def test_the_judge_reads_the_data(clips):
    for subject, clip in clips.items():
        assert read_clip(clip) == (*subject, True)


def test_directions_are_those_on_the_screen(clips):
    for direction, axis, sign in [("right", 1, 1), ("up", 0, -1)]:
        clip = clips["red", "cross", direction]
        first, *_, last = (np.argwhere(frame[..., 0] > 99).mean(0) for frame in clip)
        assert (last - first)[axis] == 16 * sign


def test_shuffled_frames_keep_their_look_and_lose_their_direction(clips):
    opposite = {"left": "right", "right": "left", "up": "down", "down": "up"}
    for subject, clip in clips.items():
        assert read_clip(clip[::-1]).direction == opposite[subject.direction]
        for order in [(0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (1, 1, 1)]:
            assert read_clip(clip[list(order)]) == (subject.colour, subject.shape, None, False)


def test_damage_is_seen(clips):
    clip = clips["red", "ring", "left"]
    assert read_clip(np.zeros_like(clip)) == (None, None, None, False)
    assert read_clip(np.maximum(clip, clips["red", "cross", "down"])).shape is None
    speckled, dimmed = clip.copy(), clip.copy()
    speckled[0, 0, 0, 0] = 255
    dimmed[1] = dimmed[1] * 0.8
    for damaged in (speckled, dimmed):
        assert read_clip(damaged) == ("red", "ring", "left", False)


def test_the_data_command_draws_what_the_shipped_teacher_was_trained_on(
    tmp_path, teacher, command, monkeypatch
):
    monkeypatch.setattr(shapes, "_CLIPS", 600)
    command("data", "shapes", "--output", tmp_path / "shapes")
    model = URSACheckpoint(tmp_path / "shapes/model", teacher.device)
    assert model.config == teacher.config
    torch.testing.assert_close(model.path.vectors, teacher.path.vectors)
    decoder, right = model.decoder.load(model.device), []
    for row in pq.read_table(tmp_path / "shapes/shapes.parquet").to_pylist():
        reading = read_clip(decoder.clip(torch.tensor(row["codes"]).view(row["shape"])))
        assert reading.is_flawless
        right.append([word in row["caption"].split() for word in reading[:3]])
    # Half of the words are redrawn, and some of those come out right by chance.
    assert np.mean(right, 0) == pytest.approx([0.5 + 0.5 / n for n in (6, 3, 4)], abs=0.06)


def test_the_teacher_is_small_and_the_captions_are_split():
    assert sum(path.stat().st_size for path in (DEMO / "video_teacher").rglob("*")) < 4_000_000
    parts = [
        (DEMO / f"shapes_{part}.txt").read_text().splitlines() for part in ("training", "held_out")
    ]
    assert sorted(itertools.chain(*parts)) == sorted(subject.caption for subject in shapes.SUBJECTS)
