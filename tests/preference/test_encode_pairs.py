"""`data encode`, from tables of pairs and of scores."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tests.clips.support import VIDEO_TEACHER
from tests.clips.test_encode import here, rows, write_grey, write_greys  # noqa: F401
from tests.training.support import metrics

BENCH = "prompt,path_A,path_B,Overall,MQ\n"


def pairs(folder="out"):
    return [(row["caption"], row["codes_win"], row["codes_lose"]) for row in rows(folder)]


def png(code):
    Image.new("L", (2, 2), round(code * 255 / 16)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def greys(tmp_path):
    for code in range(1, 7):
        write_grey(tmp_path / f"{code}.bmp", code)


def test_reward_bench_videos(encode, tmp_path):
    write_greys(tmp_path / "a.mp4", [1, 2])
    write_greys(tmp_path / "b.mp4", [8, 9])
    write_grey(tmp_path / "c.png", 3)
    lines = "x,a.mp4,b.mp4,A,same\ny,a.mp4,b.mp4,B,A\nz,a.mp4,b.mp4,same,B\nw,a.mp4,c.png,A,A\n"
    (tmp_path / "bench.csv").write_text(BENCH + lines)
    options = ("bench.csv", "--frames", 2, "--frame-stride", 1)
    assert "Skipped 1 tied, 1 unlike" in encode(*options)
    assert pairs() == [("x", [1, 2], [8, 9]), ("y", [8, 9], [1, 2])]
    assert rows()[0]["shape"] == [2, 1, 1]
    assert "as pairs by Overall" in encode(*options, "--label", "MQ", status=2)
    encode(*options, "--label", "MQ", "--output", "motion")
    assert pairs("motion") == [("y", [1, 2], [8, 9]), ("z", [8, 9], [1, 2])]


def test_another_label_is_noticed_though_the_files_have_one_size(encode, greys, tmp_path):
    (tmp_path / "bench.csv").write_text(BENCH + "x,1.bmp,2.bmp,A,B\n")
    encode("bench.csv")
    assert "as pairs by Overall" in encode("bench.csv", "--label", "MQ", status=2)


def test_pick_a_pic_pictures(encode, tmp_path):
    table = {
        "caption": ["x", "y", "z", "w"],
        "jpg_0": [png(1), png(3), png(5), png(7)],
        "jpg_1": [png(2), png(4), png(6), b"not a picture"],
        "label_0": [1.0, 0.0, 0.5, 1.0],
    }
    pq.write_table(pa.table(table), "pick.parquet")
    said = encode("pick.parquet")
    assert "Skipped 1 damaged, 1 tied" in said and "jpg_1 of pair 4: it cannot be read" in said
    assert pairs() == [("x", [1], [2]), ("y", [4], [3])]
    assert "jpg_0" not in rows()[0]
    pq.write_table(pa.table(table | {"jpg_0": table["jpg_0"][::-1]}), "pick.parquet")
    assert "from other rows" in encode("pick.parquet", status=2)


def test_scores_pair_the_best_and_worst_of_each_caption(encode, greys, tmp_path):
    lines = "x,1.bmp,9\ny,2.bmp,-1\nx,3.bmp,10\nx,4.bmp,2.5\ny,5.bmp,0\nz,6.bmp,1\nz,1.bmp,1\n"
    (tmp_path / "scores.csv").write_text("prompt,path,reward\n" + lines + "alone,1.bmp,3\n")
    assert "Skipped 2 tied" in encode("scores.csv", "--score", "reward")
    assert pairs() == [("x", [3], [4]), ("y", [5], [2])]
    assert (rows()[0]["score_win"], rows()[0]["score_lose"]) == (10, 2.5)
    assert (rows()[0]["path_win"], rows()[0]["path_lose"]) == ("3.bmp", "4.bmp")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (BENCH + "x,1.bmp,2.bmp,C,A\n", (), "line 2: its Overall is 'C', not one of 'A', 'B'"),
        (BENCH + "x,1.bmp,2.bmp,same,A\n", (), "No file could be encoded: 1 tied"),
        (BENCH + "x,1.bmp,2.bmp,A,A\n", ("--label", "VQ"), "has no column VQ"),
        (BENCH + "x,1.bmp,2.bmp,A,A\n", ("--score", "MQ"), "--score is for single clips"),
        ("caption,jpg_0,jpg_1,label_0\nx,1.bmp,2.bmp,1\n", (), "not the bytes of a picture"),
        ("prompt,path,r\nx,1.bmp,1\n", ("--label", "r"), "--label is for pairs"),
        ("prompt,path,r\nx,1.bmp,1\nx,2.bmp,\n", ("--score", "r"), "line 3: its r is None"),
        ("prompt,path,r\nx,1.bmp,1\nx,2.bmp,oops\n", ("--score", "r"), "line 3: its r is 'oops'"),
        ("prompt,path,r\nx,1.bmp,1\nx,1.bmp,5\n", ("--score", "r"), "line 3: its clip has a score"),
        ("caption,jpg_0,jpg_1,label_1\nx,1,2,1\n", ("--label", "label_1"), "would swap winners"),
        ("prompt,path_A,path_B,Overall,timestamp\nx,1,2,A,3\n", (), "add --ignore-timestamps"),
    ],
)
def test_a_faulty_table_is_refused(table, options, message, encode, greys, tmp_path):
    (tmp_path / "table.csv").write_text(table)
    assert message in encode("table.csv", *options, status=2)


def test_from_samples_and_their_scores_to_a_step(command, tmp_path):
    sampling = ("--prompt", "a red ring moving up", "--samples-per-prompt", 3, "--steps", 3)
    command("sample", VIDEO_TEACHER, *sampling, "--output", "samples")
    with (tmp_path / "scores.jsonl").open("w") as table:
        for reward, path in enumerate(sorted(tmp_path.glob("samples/*.mp4"))):
            prompt = json.loads(path.with_suffix(".json").read_text())["prompt"]
            print(json.dumps({"path": str(path), "prompt": prompt, "reward": reward}), file=table)
    encoding = ("--score", "reward", "--model", VIDEO_TEACHER)
    command("data", "encode", "scores.jsonl", *encoding, "--output", "out")
    assert [(row["score_win"], row["shape"]) for row in rows()] == [(2, [3, 4, 4])]
    short = ("training.max_train_steps=1", "evaluation.holdout=0", "evaluation.every=0")
    quiet = ("experiment.sample_every=0", "experiment.tensorboard=false")
    command("config=preference_demo", "preference.data=out", *short, *quiet)
    assert metrics(tmp_path / "experiments/preference_demo")[0]["policy_grad_norm"] > 0
