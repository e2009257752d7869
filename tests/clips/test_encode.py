"""`data encode`, from files to a trained step."""

import csv
import json
import os
import shutil
import signal
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from safetensors.torch import load_file

import tokenstream
from tests.clips.support import CPU, DEMO, GOLDEN, VIDEO_TEACHER, demo_grid, write_video
from tests.training.ranks import Ranks
from tests.training.support import metrics
from trainer.io.media import write_clip
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import Encoder
from trainer.recipes.ursa.encode import encoding

# Its 17 codes are evenly spaced greys, one pixel each.
GREYS = DEMO / "teacher"
ONE_PIXEL = ("--model", GREYS, "--height", 1, "--width", 1)
PANDA = "videoID,timestamp,caption,matching_score\n"
KOALA = "videoID,url,timestamp,caption,motion_score\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def encode(command):
    def call(source, *options, status=0):
        arguments = ("data", "encode", source, "--output", "out", *ONE_PIXEL, *options)
        return command(*arguments, status=status)

    return call


def write_grey(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (2, 2), round(code * 255 / 16)).save(path)


def write_greys(path, codes):
    write_video(path, [np.full((16, 16, 3), round(code * 255 / 16), np.uint8) for code in codes])


def write_pictures(folder, count=34):
    """As BMP, whose size no library's version changes."""
    for number in range(count):
        write_grey(folder / f"{number:02d}.bmp", number % 17)
        (folder / f"{number:02d}.txt").write_text(f"grey {number}")


def assert_all_pictures(folder, count=34):
    wanted = [(f"grey {number}", [number % 17]) for number in range(count)]
    assert [(row["caption"], row["codes"]) for row in rows(folder)] == wanted


def rows(folder="out"):
    return pq.read_table(folder).to_pylist()


def test_files_give_upstreams_codes(command, tmp_path):
    golden = load_file(GOLDEN / "expected.safetensors")
    clip = golden["cosmos_clip_pixels"][0].permute(1, 2, 3, 0).numpy()
    # Upstream's stride of 2 passes over the black frames.
    write_video(tmp_path / "clips/a.mp4", [kept * frame for frame in clip for kept in (1, 0)])
    (tmp_path / "clips/a.txt").write_text("a kite\n")
    shutil.copytree(GOLDEN / "cosmos_vae", "model/vae")
    size = ("--frames", 10, "--height", 16, "--width", 24)
    said = command("data", "encode", "clips", "--model", "model", "--output", "out", *size)
    assert "rounded down to 9×16×24" in said
    codes = golden["cosmos_clip_ids"].flatten().tolist()
    assert rows() == [{"caption": "a kite", "path": "a.mp4", "codes": codes, "shape": [3, 2, 3]}]


@pytest.mark.filterwarnings("error:.*left out")
def test_the_teacher_of_shapes_trains_on_its_own_mp4s(command, tmp_path):
    decoder = DecoderFolder(VIDEO_TEACHER / "vae").load(CPU)
    grids = [demo_grid(number) for number in range(0, 72, 7)]
    for number, grid in enumerate(grids):
        write_clip(tmp_path / f"clips/{number:02d}.mp4", decoder.clip(grid), fps=12)
        (tmp_path / f"clips/{number:02d}.txt").write_text("a red ring")
    model = ("--model", VIDEO_TEACHER)
    command("data", "encode", "clips", *model, "--output", "out")
    # Compression can move a thin shape to the next shade.
    assert np.mean(np.array([row["codes"] for row in rows()]) == np.reshape(grids, (11, -1))) > 0.98
    command(
        *("config=shapes_teacher", f"denoise.model={VIDEO_TEACHER}", "denoise.data=out"),
        *("denoise.from_scratch=false", "denoise.batch_size_per_gpu=4", "experiment.log_every=1"),
        *("training.max_train_steps=1", "experiment.output_dir=run", "experiment.sample_every=0"),
        "experiment.tensorboard=false",
    )
    assert np.isfinite(metrics(tmp_path / "run")[0]["loss"])


def test_a_folders_unusable_files_are_named_and_counted(encode, tmp_path):
    folder = tmp_path / "clips"
    write_greys(folder / "b/Küche 100%d.MOV", range(5))
    write_grey(folder / "still.png", 9)
    write_greys(folder / "short.mp4", range(4))
    (folder / "broken.mp4").write_text("not a video")
    (folder / "gone.mp4").symlink_to("nowhere")
    (folder / "b/loop").symlink_to(folder)
    (folder / "._still.png").write_text("left by macOS")
    for stem in ("b/Küche 100%d", "still", "short", "broken", "gone"):
        (folder / f"{stem}.txt").write_text("null")
    write_grey(folder / "bare.png", 1)
    said = encode("clips", "--frames", 3)
    assert rows() == [
        {"caption": "null", "path": "b/Küche 100%d.MOV", "codes": [0, 2, 4], "shape": [3, 1, 1]},
        {"caption": "null", "path": "still.png", "codes": [9], "shape": [1, 1, 1]},
    ]
    assert "Skipped 1 damaged, 1 missing, 1 short, 1 uncaptioned" in said
    listed = map(json.loads, (tmp_path / "out/_skipped.log").read_text().splitlines())
    causes = {line["path"]: line["cause"] for line in listed}
    assert causes == {
        "clips/bare.png": "uncaptioned",
        "clips/broken.mp4": "damaged",
        "clips/gone.mp4": "missing",
        "clips/short.mp4": "short",
    }
    assert all(path in said for path in causes)


def test_a_tables_other_columns_keep_their_types(encode, tmp_path):
    write_grey(tmp_path / "set/sub/a.png", 3)
    table = pa.table(
        {
            # The first part has no file, and the second no tags.
            "Path": ["absent.png"] * 8 + ["sub\\a.png"] * 8 + [str(tmp_path / "set/sub/a.png")],
            "caption": ["007"] * 17,
            "flow": pa.array([0.35] * 17, pa.float32()),
            "day": [date(2024, 2, 29)] * 17,
            "tags": [None] * 16 + [["sea"]],
            "shape": ["round"] * 17,
        }
    )
    pq.write_table(table, "set/list.parquet")
    assert "Skipped 8 missing" in encode("set/list.parquet")
    written = pq.read_table("out")
    assert written["codes"].to_pylist() == [[3]] * 9
    kept = written.drop_columns(["codes", "shape"]).rename_columns({"source_shape": "shape"})
    assert kept.select(table.column_names).equals(table.slice(8))


def test_a_metadata_file_lists_a_folder(encode, tmp_path):
    write_grey(tmp_path / "set/a.png", 3)
    lines = [{"file_name": "a.png", "text": text, "n": 1} for text in ("a boat", "")]
    (tmp_path / "set/metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert "Rows without a text are left out, 1 in all" in encode("set")
    assert rows() == [
        {"caption": "a boat", "file_name": "a.png", "n": 1, "codes": [3], "shape": [1, 1, 1]}
    ]


def test_koalas_rows_are_cut_from_their_videos(encode, tmp_path):
    write_greys(tmp_path / "videos/abc_1.mp4", range(17))
    write_greys(tmp_path / "videos/xyz.mkv", range(16, -1, -1))

    def line(video, start, end, motion=9.5):
        times = f"\"['0:00:{start}', '0:00:{end}']\""
        url = f"https://www.youtube.com/watch?v={video[:3]}"
        return f'{video},{url},{times},"one, ""two""\nthree",{motion}\n'

    first = line("abc_1", "00.200", "00.400") + line("abc_1", "00.000", "00.400", motion=0.1)
    second = line("xyz_7", "00.400", "01.000") + line("xyz_8", "00.200", "00.280")
    (tmp_path / "Koala_1.csv").write_text(KOALA + first)
    (tmp_path / "Koala_2.csv").write_text(KOALA + second + line("new_1", "00.000", "01.000"))
    options = ("--media", "videos", "--frames", 2, "--filter", "motion_score > 1")
    said = encode("Koala_*.csv", *options)
    assert [row["codes"] for row in rows()] == [[5, 7], [6, 4]]
    assert (rows()[0]["caption"], rows()[0]["motion_score"]) == ('one, "two"\nthree', 9.5)
    assert "xyz.mkv: it gives 1 frames from 0.2 s to 0.28 s" in said and "new_1.mp4" in said
    assert "other rows" in encode("Koala_*.csv", *options, "--ignore-timestamps", status=2)
    shutil.rmtree("out")
    encode("Koala_*.csv", *options, "--ignore-timestamps")
    assert [row["codes"] for row in rows()] == [[0, 2], [16, 14], [16, 14]]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ("path,caption\na.png,\na.png,x\nfile:///a.png,y", (), "line 4: file:///a.png is a URL"),
        ("path,caption\na.png,x\n,y", (), "line 3: it names no file"),
        ("path,caption\nconcat:a.png,x", (), "No file could be encoded: 1 missing"),
        ("clip,caption\na.png,x", (), "only clip, caption. Name it with --file-column"),
        ("path,caption\na.png,x", ("--file-column", "clip"), "has no column clip"),
        ("path,prompt\na.png,x\na.png", (), "line 3: the row has 1 fields"),
        ("path,text\na.png,x", ("--filter", "scor > 1"), 'no column "scor"'),
        (
            PANDA + "a,\"[['0:00:01','0:00:02']]\",x,[]",
            (),
            "line 2: its caption is 'x', not a list",
        ),
        ("path,caption\na.png,x", ("--fps", 8, "--frame-stride", 1), "not both"),
        ("path,caption\na.png,x", ("--fps", "nan"), "--fps must be above 0"),
        ("path,caption\na.png,x", ("--frames", 10**5), "4096"),
        ("path,caption\na.png,x", ("--frames", 999, "--width", 999, "--height", 999), "too large"),
        (
            PANDA + "a,\"[['0:00:01','0:00:02']]\",\"['x','y']\",[]",
            (),
            "line 2: it lists 1 spans and 2",
        ),
        (
            PANDA + "a,\"[['0:00:01','0:00:02']]\",['x'],[]",
            ("--ignore-timestamps",),
            "several spans",
        ),
        ("path,title\na.png,x", (), 'no column "caption"'),
        ("path,caption\na.png,x", ("--column", "title"), 'no column "title"'),
        ("path,caption,timestamp\na.png,x,2024-01-01", (), "add --ignore-timestamps"),
        ("path,caption,timestamp\na.png,x,\"['0:00:09','0:00:01']\"", (), "ends before it starts"),
        ("path,caption\na.png,x", ("--ignore-timestamps",), "has no timestamp column"),
        ("path,caption\na.png,x", ("--media", "absent"), "there is no folder absent"),
        ("path,caption\na.png,x", ("--output", "."), "is not empty"),
    ],
)
def test_a_faulty_table_is_refused_and_leaves_nothing(encode, tmp_path, table, options, message):
    write_grey(tmp_path / "a.png", 3)
    (tmp_path / "list.csv").write_text(table + "\n")
    assert message in encode("list.csv", *options, status=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "list.csv"]


def test_a_faulty_folder_is_refused(encode, tmp_path):
    write_grey(tmp_path / "set/a.png", 3)
    assert "none has a caption" in encode("set", status=2)
    assert "--filter is for tables" in encode("set", "--filter", "n > 1", status=2)
    for name in ("metadata.csv", "metadata.jsonl"):
        (tmp_path / "set" / name).touch()
    assert "Give one as the source" in encode("set", status=2)


def test_reading_runs_ahead_of_the_encoder_but_not_far(encode, tmp_path, monkeypatch):
    write_pictures(tmp_path / "set")
    asked, seen = [], []
    submit, codes = encoding.ThreadPoolExecutor.submit, Encoder.codes
    monkeypatch.setattr(
        encoding.ThreadPoolExecutor, "submit", lambda *call: asked.append(0) or submit(*call)
    )
    monkeypatch.setattr(Encoder, "codes", lambda *call: seen.append(len(asked)) or codes(*call))
    encode("set", "--threads", 2)
    assert seen == [min(row + 5, 34) for row in range(34)]


def die_in_the_third_part():
    codes, calls = Encoder.codes, iter(range(18))

    def mortal(*call):
        if next(calls, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return codes(*call)

    Encoder.codes = mortal


def test_a_killed_command_resumes_on_more_ranks(tmp_path):
    write_pictures(tmp_path / "set")
    (tmp_path / "set/33.bmp").write_text("damaged")
    arguments = ("data", "encode", tmp_path / "set", "--output", tmp_path / "out", *ONE_PIXEL)
    assert Ranks(arguments, prepare=die_in_the_third_part).wait() == [-signal.SIGKILL]
    for source in (tmp_path / "out", f"{tmp_path}/**/*.parquet"):
        with pytest.raises(tokenstream.FileError):
            tokenstream.Stream(source, batch_size=1)
    done = {path.name: path.stat().st_ino for path in tmp_path.glob(".out.partial/part-*")}
    said = Ranks(arguments, 2).succeed()
    assert "2 of 5 parts are done" in said and "Skipped 1 damaged" in said
    assert done == {name: (tmp_path / "out" / name).stat().st_ino for name in done}
    assert_all_pictures(tmp_path / "out", 33)


def test_pandas_lists_give_a_clip_for_each_span(encode, tmp_path):
    write_greys(tmp_path / "abc.mp4", range(17))
    spans = [["0:00:00.080", "0:00:00.200"], ["0:00:00.400", "0:00:00.600"]]
    captions = ["A kite, rising.", "A dog's run."]
    with (tmp_path / "panda.csv").open("w") as file:
        file.write(PANDA)
        csv.writer(file).writerows(["abc", spans[n:], captions[n:], [0.4, 0.5][n:]] for n in (0, 1))
    encode("panda.csv", "--frames", 2)
    kite, dog = (captions[0], "0.4", [2, 4]), (captions[1], "0.5", [10, 12])
    assert [(r["caption"], r["matching_score"], r["codes"]) for r in rows()] == [kite, dog, dog]


def test_a_column_of_files_is_found_or_named_and_stays_as_written(encode, tmp_path):
    write_greys(tmp_path / "1.10.mp4", [10])
    write_greys(tmp_path / "1.1.mp4", [1])
    (tmp_path / "ids.csv").write_text("videoID,caption,other\n1.10,x,1.1.mp4\n")
    encode("ids.csv")
    assert [(row["videoID"], row["codes"]) for row in rows()] == [("1.10", [10])]
    encode("ids.csv", "--file-column", "other", "--output", "other")
    (tmp_path / "openvid.csv").write_text("video,caption\n1.1.mp4,x\n")
    encode("openvid.csv", "--output", "openvid")
    assert rows("other")[0]["codes"] == rows("openvid")[0]["codes"] == [1]


def test_no_column_is_written_twice(encode, tmp_path):
    write_grey(tmp_path / "a.png", 3)
    (tmp_path / "list.csv").write_text("path,caption,shape,source_shape\na.png,x,round,square\n")
    encode("list.csv")
    [row] = rows()
    assert (row["source_source_shape"], row["source_shape"]) == ("round", "square")


def test_no_captioned_file_is_left_out_in_silence(encode, tmp_path):
    folder = tmp_path / "set"
    for code, name in enumerate(["a.jfif", "b", "c.png", "c.bin", "d.png"]):
        write_grey(folder / "new.png", code)
        (folder / "new.png").rename(folder / name)
    for name in ["a.txt", "b.TXT", "c.txt", "d.png.txt", "e.txt", "gone.txt", "c.json", "e.jxl"]:
        (folder / name).write_text("words")
    said = encode("set")
    found = [(row["path"], *row["codes"]) for row in rows()]
    assert found == [("a.jfif", 0), ("b", 1), ("c.bin", 3), ("c.png", 2), ("d.png", 4)]
    assert "e.jxl: it cannot be read" in said and "are left out: set/gone.txt." in said


def test_captions_in_another_encoding(encode, tmp_path):
    write_pictures(tmp_path / "set", 3)
    for number, codec in enumerate(["cp1252", "utf-8", "cp1252"]):
        (tmp_path / f"set/0{number}.txt").write_text("a café", codec)
    assert "not UTF-8: set/00.txt, set/02.txt." in encode("set", status=2)
    assert "is unknown" in encode("set", "--encoding", "ansi-ish", status=2)
    encode("set", "--encoding", "cp1252")
    assert [row["caption"] for row in rows()] == ["a café"] * 3


def test_captions_that_training_will_cut_are_counted(encode, tmp_path):
    write_pictures(tmp_path / "set", 3)
    for number, words in enumerate([3, 4, 9]):
        (tmp_path / f"set/0{number}.txt").write_text(" ".join(["seven"] * words))
    assert "Captions longer than the model's 3 tokens: 2." in encode("set")


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"a.png,caf\xe9", "with --encoding"),
        (b'a.png,"x', "`tokenstream prepare`"),
        (b"a.png,x,y", "`tokenstream prepare`"),
        (b'a.png,"x \\"y\\" z"', "`tokenstream prepare`"),
    ],
)
def test_advice_names_only_this_commands_options(encode, tmp_path, content, advice):
    (tmp_path / "list.csv").write_bytes(b"path,prompt\n" + content + b"\n")
    said = encode("list.csv", status=2).rpartition("list.csv")[2]
    assert said.startswith(", line 2") and advice in said
    assert "=" not in said and "set " not in said
