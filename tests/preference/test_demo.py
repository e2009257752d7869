"""The demo's pairs and its judge."""

import json

import numpy as np
import pyarrow.parquet as pq

from tests.clips.support import CPU, DEMO, VIDEO_TEACHER
from trainer.models.ursa.decoders import DecoderFolder
from trainer.recipes.ursa.preference import shade_report
from trainer.recipes.ursa.toys import shapes


def test_the_shipped_pairs_are_those_that_the_code_draws(tmp_path):
    shapes.write_pairs(tmp_path / "pairs.parquet")
    shipped = pq.read_table(DEMO / "shade_pairs.parquet").to_pydict()
    assert pq.read_table(tmp_path / "pairs.parquet").to_pydict() == shipped
    assert not {*shipped["caption"]} & {*(DEMO / "shapes_held_out.txt").read_text().splitlines()}


def test_the_judge_finds_the_brightest_shade_in_pixels():
    decoder, random = DecoderFolder(VIDEO_TEACHER / "vae").load(CPU), np.random.default_rng(0)
    clips = [decoder.clip(shapes.draw_clip(subject, random)) for subject in shapes.SUBJECTS]
    assert {clip.max() for clip in clips} == {153, 204, 255}
    assert [shapes.is_bright(clip) for clip in clips] == [clip.max() == 255 for clip in clips]
    assert not shapes.is_bright(np.zeros_like(clips[0]))


def test_the_demo_ends_with_its_report(tmp_path, command, monkeypatch):
    monkeypatch.setattr(shade_report, "_CLIPS_PER_CAPTION", 1)
    short = ("training.max_train_steps=1", "evaluation.holdout=0", "evaluation.every=0")
    quiet = ("experiment.sample_every=0", "experiment.tensorboard=false")
    command("config=preference_demo", f"experiment.output_dir={tmp_path}", *short, *quiet)
    judged = json.loads((tmp_path / "judged.json").read_text())
    assert judged["before"]["prompt_match"] > 0.9 and 0 < judged["before"]["bright"] < 1
    assert (tmp_path / "samples/comparison.gif").exists()
