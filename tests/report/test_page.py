"""What a report shows of runs and of encoded folders, and where it may be written."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.torch import load_file

from tests.report.support import HOSTILE, SCORES, VIDEO_TEACHER, Page, write_run
from tests.training.support import metrics
from trainer.commands.open_model import run_settings
from trainer.io.media import write_clip
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import Decoder
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.prompts import evaluation_prompts
from trainer.report.charts import thinned
from trainer.report.run import Curve, Run
from trainer.runs.folder import RunFolder


@pytest.fixture
def report(command, tmp_path):
    def call(*arguments):
        said = command("report", *arguments, "--output", tmp_path / "report")
        page = Page(tmp_path / "report")
        page.said = " ".join(said.split())
        return page

    return call


def assert_shows(video, codes):
    """Compare a video with the decoded codes, away from the edges that compression blurs."""
    decoder = DecoderFolder(VIDEO_TEACHER / "vae").load(torch.device("cpu"))
    frames = []
    with Image.open(video) as file:
        for frame in ImageSequence.Iterator(file):
            pixels = np.array(frame.convert("RGB"))
            frames += [pixels] * round(
                (frame.info["duration"] or 1000) * 3 / 1000
            )  # Equal frames merge.
    frames = np.stack(frames)
    wanted = decoder.clip(torch.as_tensor(codes).long().reshape(3, 4, 4)).astype(int)
    assert np.abs(frames[:, 2::4, 2::4] - wanted).mean() < 4


def test_validation_stores_each_clip_with_its_prompt(video_run):
    folder = video_run / "samples/versus-teacher-000001"
    record = json.loads((folder / "clips.json").read_text())
    [teacher] = video_run.glob("evaluations/teacher-*/many_steps.safetensors")
    assert record["columns"] == ["teacher", "student"]
    settings = run_settings(RunFolder(video_run))
    scored = evaluation_prompts(settings, open_base(settings), settings.evaluation.max_prompts)
    assert record["prompts"] == scored.texts and set(scored.texts) == set(HOSTILE)
    assert_shows(folder / record["files"][2][0][1], load_file(teacher)["codes"][5])
    assert folder.with_suffix(".gif").exists()


def test_step_0_is_on_the_curves_but_not_among_the_metrics(video_run):
    curves = Run.read("run", RunFolder(video_run)).curves
    assert [line["step"] for line in metrics(video_run)] == [1, 2]
    assert curves["eval/variance"].steps.tolist() == [0, 1, 2]
    assert curves["loss"].values.tolist() == [line["loss"] for line in metrics(video_run)]


def test_the_pool_is_decoded_once(video_run, report, monkeypatch):
    pool = pq.read_table(video_run / "pool.parquet").to_pydict()
    page = report(video_run, "--clips", 2)
    assert_shows(page.videos[-2], pool["codes"][0])
    assert_shows(page.videos[-1], pool["codes"][3])
    assert pool["caption"][3] in page.html
    monkeypatch.setattr(Decoder, "clip", None)
    assert report(video_run, "--clips", 2).videos == page.videos


def test_an_older_run_whose_teacher_has_moved(video_run, report, tmp_path):
    old = shutil.copytree(video_run, tmp_path / "old")
    for folder in old.glob("samples/*/"):
        shutil.rmtree(folder)
    (old / "metrics.jsonl").write_text('{"step": 1, "loss": 1, "val/frechet": 2}\n')
    config = (old / "config.yaml").read_text()
    (old / "config.yaml").write_text(config.replace(str(VIDEO_TEACHER), "/gone/teacher"))
    page = report(old)
    assert "/gone/teacher: there is no such folder" in page.said and "--model" in page.html
    # The picture of step 2 is from beyond the last logged step.
    assert page.html.count('.gif"') == 2 and "eval/frechet" in page.charts


def test_scores_are_shown_with_their_errors(report, tmp_path):
    page = report(write_run(tmp_path / "run", scores=SCORES))
    for row in (
        ["distance", "0.01 ± 0.02", "0.9", "0.25 ± 0.03"],
        ["equivalent_steps", "6 (4.5 to ?)"],
        ["1", "2", "0.9 ± 0.05"],
        ["accuracies.1", "0.75"],
        ["before_training.perplexity", "31.5"],
    ):
        assert row in page.rows
    assert set(page.charts) == {"distance by the teacher's steps", "distance", "equivalent_steps"}
    assert SCORES["headline"] in page.html and "No step has been logged yet" in page.html


def test_dollar_signs_in_a_chart_are_no_formula(report, tmp_path):
    sets = {"student_$a^2$<b>": 1.0}
    page = report(write_run(tmp_path / "run", scores={"x": sets, "x_error": sets}))
    assert "student $a^2$<b>" in ElementTree.parse(page.charts["x"]).getroot().itertext()


def test_a_run_in_progress(report, tmp_path):
    scored = {
        "eval/d": 3.0,
        "eval/d_error": 0.5,
        "eval/teacher_d": 1.0,
        "eval/teacher_d_error": 0.25,
    }
    scored |= {"eval/n": 4.0, "eval/n_low": 2.0, "eval/n_high": 8.0}
    lines = [{"step": 1, "loss": None}, {"step": 3, "loss": 1, **scored}, {"step": 4, "loss": 2}]
    folder = write_run(tmp_path / "run", lines, scores={"step": 1, "d": 9.0})
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('oops\n{"step": 5, "lo')
    page, curves = report(folder), Run.read("run", RunFolder(folder)).curves
    assert set(page.charts) == {"d", "n", "eval/d", "eval/n", "loss"}
    assert ["d", "1 ± 0.25", "3 ± 0.5"] in page.rows and page.rows[1][2:4] == [
        "Not finished",
        "4 of 3",
    ]
    assert "metrics.jsonl, line 4" in page.said and "(1 in all)" in page.said
    assert np.ravel(curves["eval/d"]).tolist() == [3, 3, 2.5, 3.5]
    assert np.ravel(curves["eval/n"]).tolist() == [3, 4, 2, 8]
    assert "stroke-dasharray" in page.charts["eval/d"].read_text()


def test_runs_are_overlaid_and_their_settings_compared(report, tmp_path):
    lines = [{"step": 1, "loss": 1.0}]
    first = write_run(tmp_path / "a/run", lines, {"training.seed": 1})
    second = write_run(tmp_path / "b/run", lines, {"distill.tau": 0.3})
    page = report(first, second)
    start = page.rows.index(["Those that differ", "a/run", "b/run"])
    differing = {row[0] for row in page.rows[start + 1 :] if len(row) == 3}
    assert differing == {"experiment.output_dir", "training.seed", "distill.tau"}
    assert all(colour in page.charts["loss"].read_text() for colour in ("#0072b2", "#d55e00"))


def test_previews_of_any_recipe(report, tmp_path):
    folder = write_run(tmp_path / "run", [{"step": 100, "loss": 1.0}])
    (folder / "samples").mkdir()
    for step in range(1, 101):
        for suffix in ("txt", "wav", "npy"):
            (folder / f"samples/step-{step:06d}.{suffix}").write_text(f"<{step}>")
    html = report(folder).html
    assert html.count("<template") == html.count("<audio") == 24 and ".npy" not in html
    assert "<pre>&lt;1&gt;</pre>" in html and "<pre>&lt;100&gt;</pre>" in html


def test_a_run_of_a_recipe_that_is_not_installed(report, tmp_path):
    folder = write_run(tmp_path / "run", [{"step": 1, "loss": 1.0}])
    (folder / "config.yaml").write_text(
        "recipe: elsewhere\nits: {rate: 3, data: 'https://me:hunter2@example.invalid/p'}\n"
    )
    page = report(folder)
    assert ["its.rate", "3"] in page.rows and "loss" in page.charts
    assert "hunter2" not in page.html


def test_a_long_run_gives_a_small_page_that_keeps_its_spikes(report, tmp_path):
    steps, losses = np.arange(1, 90_001), np.random.default_rng(0).random(90_000)
    losses[54_321] = 50
    lines = [{"step": step, "loss": loss} for step, loss in enumerate(losses.tolist(), 1)]
    assert report(write_run(tmp_path / "run", lines)).charts["loss"].stat().st_size < 50_000
    curve, runs = thinned(Curve(steps, losses, *np.full((2, 90_000), np.nan))), (300, -1)
    np.testing.assert_allclose(curve.values, losses.reshape(runs).mean(1))
    np.testing.assert_array_equal(curve.high, losses.reshape(runs).max(1))


def test_a_refresh_removes_only_its_own_stale_files(report, tmp_path):
    folder = write_run(tmp_path / "run", [{"step": 1, "loss": 1.0}])
    stale = report(folder).charts["loss"]
    notes = [tmp_path / "report/notes.txt", stale.with_name("mine.svg")]
    for path in notes:
        path.write_text("mine")
    fresh = report(write_run(folder, [{"step": 1, "loss": 2.0}])).charts["loss"]
    assert fresh.exists() and not stale.exists() and all(path.exists() for path in notes)


@pytest.mark.parametrize("name", ["index.html", "thesis.tex"])
def test_another_folder_is_never_written_to(command, tmp_path, name):
    (theirs := tmp_path / "site" / name).parent.mkdir()
    theirs.write_text("mine")
    said = command("report", write_run(tmp_path / "run"), "--output", theirs.parent, status=2)
    assert "is not a report" in said
    assert [path.read_text() for path in theirs.parent.iterdir()] == ["mine"]


def test_what_is_no_run_is_refused(command, tmp_path):
    output = ["--output", tmp_path / "report"]
    assert "no such folder" in command("report", tmp_path / "absent", *output, status=2)
    assert "is not a run's folder" in command("report", tmp_path, *output, status=2)
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize("options", [[], ["--score", "stars"]])
def test_an_encoded_folder(video_run, report, command, tmp_path, options):
    rows = []
    for number, shade in enumerate((30, 220)):
        write_clip(tmp_path / f"{number}.mp4", np.full((6, 32, 32, 3), shade, np.uint8), 12)
        rows.append({"path": f"{number}.mp4", "caption": HOSTILE[0], "stars": number})
    table, encoded = tmp_path / "clips.jsonl", tmp_path / "encoded"
    table.write_text("\n".join(map(json.dumps, rows)))
    command("data", "encode", table, "--model", VIDEO_TEACHER, "--output", encoded, *options)

    refused = ["report", encoded, "--output", tmp_path / "report"]
    assert "--model" in command(*refused, status=2)
    assert "was not encoded by" in command(
        *refused, "--model", VIDEO_TEACHER.with_name("teacher"), status=2
    )
    page = report(encoded, "--model", VIDEO_TEACHER)
    stored = pq.read_table(encoded / "part-000000.parquet").to_pydict()
    codes = stored["codes_win"] + stored["codes_lose"] if options else stored["codes"]
    for video, grid in zip(page.videos, codes, strict=True):
        assert_shows(video, grid)
    assert "&lt;script&gt;" in page.html and HOSTILE[0] not in page.html
    if not options:
        assert report(encoded, video_run).videos[-2:] == page.videos
