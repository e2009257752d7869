"""`data encode` on a folder that it has begun or finished."""

import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

import tokenstream
from tests.clips.support import GOLDEN
from tests.clips.test_encode import (  # noqa: F401
    ONE_PIXEL,
    assert_all_pictures,
    here,
    rows,
    write_grey,
    write_greys,
    write_pictures,
)
from tests.training.ranks import Ranks
from trainer.data import encoded_record
from trainer.data.encoded_record import require_complete
from trainer.errors import UserError
from trainer.models.ursa.decoders.blocks import Encoder
from trainer.recipes.ursa.encode import folder as encoded_folder
from trainer.recipes.ursa.encode.folder import EncodedFolder


@pytest.fixture
def pictures(tmp_path):
    """34 pictures, which make five parts, and a table of them."""
    write_pictures(tmp_path / "set")
    lines = (f"set/{number:02d}.bmp,grey {number}\n" for number in range(34))
    Path("list.csv").write_text("path,caption\n" + "".join(lines))
    return tmp_path / "set"


@pytest.fixture
def cost(encode, monkeypatch):
    """Run the command, and return how many clips went through the encoder."""
    calls, codes = [], Encoder.codes
    monkeypatch.setattr(Encoder, "codes", lambda *call: calls.append(0) or codes(*call))

    def call(*arguments):
        calls.clear()
        encode(*arguments)
        return len(calls)

    return call


def contents(folder="out"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.parquet")}


def stop_after(monkeypatch, parts, then=None):
    """Interrupt the next command once it has written so many parts, or call `then`."""
    write, written = EncodedFolder.write_part, []

    def counting(*arguments):
        written.append(write(*arguments))
        if len(written) == parts:
            if not then:
                raise UserError("stopped")
            then()

    monkeypatch.setattr(EncodedFolder, "write_part", counting)


def test_a_clip_that_is_mended_during_a_stop_costs_no_other(encode, cost, pictures, monkeypatch):
    for number in (3, 33):
        (pictures / f"{number:02d}.bmp").write_text("half a download")
    stop_after(monkeypatch, 4)
    encode("set", status=2)
    with pytest.raises(UserError, match="was stopped"):
        require_complete(".out.partial")
    write_grey(pictures / "03.bmp", 3)
    write_grey(pictures / "33.bmp", 16)
    assert cost("set") == 3
    assert_all_pictures("out")


def test_a_change_that_keeps_a_files_size_and_date_is_noticed(cost, pictures):
    cost("set")
    before = (pictures / "09.bmp").stat()
    write_grey(pictures / "09.bmp", 0)
    os.utime(pictures / "09.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cost("set") == 1
    assert rows()[9]["codes"] == [0]


def test_rows_may_be_removed_reworded_and_added(encode, cost, pictures, monkeypatch):
    cost("set")
    Path("out/notes.md").write_text("mine")
    for name in ("00", "01", "02"):
        (pictures / f"{name}.bmp").unlink()
    (pictures / "20.txt").write_text("another caption")
    write_grey(pictures / "15b.bmp", 7)
    (pictures / "15b.txt").write_text("new")
    stop_after(monkeypatch, 1)
    assert "3 of its 34 clips" in encode("set", status=2)
    assert not Path("out").exists()
    assert cost("set") == 1
    encode("set", "--output", "fresh")
    assert contents() == contents("fresh")
    others = {path.name for path in Path("out").iterdir()} - contents().keys()
    assert others == {"_encoding.json", "_receipts", "_skipped.log", ".unlisted", "notes.md"}


def test_clips_that_leave_the_source_and_return_are_not_encoded_again(cost, pictures):
    def move(numbers, start, end):
        for number in numbers:
            Path(start, f"{number:02d}.txt").rename(Path(end, f"{number:02d}.txt"))

    cost("set")
    move(range(3, 13), "set", ".")
    assert cost("set") == 0
    for source in ("out", "out/**/*.parquet"):
        assert tokenstream.Stream(source, batch_size=1).num_rows == 24
    for numbers in (range(5, 10), (3, 4, 10, 11, 12)):
        move(numbers, ".", "set")
        assert cost("set") == 0
    assert_all_pictures("out")
    assert not Path("out/.unlisted").exists()


def test_a_source_that_has_lost_most_captions_is_refused(encode, pictures):
    encode("set")
    for path in pictures.glob("[012]*.txt"):
        path.unlink()
    assert "for 30 of its 34 clips" in encode("set", status=2)
    assert_all_pictures("out")


def test_a_part_from_elsewhere_is_left_alone(encode, pictures):
    encode("set")
    added = shutil.copy("out/part-000000.parquet", "out/part-000100.parquet")
    (pictures / "20.txt").write_text("another caption")
    encode("set")
    assert Path(added).exists()


def test_reordering_reads_only_a_small_group_for_each_row(cost, pictures, monkeypatch):
    monkeypatch.setattr(encoded_folder, "_GROUP_BYTES", 150)
    cost("list.csv")
    header, *lines = Path("list.csv").read_text().splitlines()
    order = [number * 9 % 34 for number in range(34)]
    Path("list.csv").write_text("\n".join([header, *(lines[number] for number in order)]))
    groups, read = [], encoded_folder._read_group
    monkeypatch.setattr(
        encoded_folder, "_read_group", lambda *call: groups.append(read(*call)) or groups[-1]
    )
    assert cost("list.csv") == 0
    assert [row["codes"] for row in rows()] == [[number % 17] for number in order]
    assert 1 < max(map(len, groups)) < 8


def test_training_reads_through_a_copied_folder_only_once(monkeypatch):
    shutil.copytree(GOLDEN / "finished-v2", "out")
    read, digest = [], encoded_record.file_digest
    monkeypatch.setattr(encoded_record, "file_digest", lambda at: read.append(at) or digest(at))
    require_complete("out")
    require_complete("out")
    assert len(read) == 5
    flip_a_bit(Path("out/part-000004.parquet"))
    for _ in range(2):
        with pytest.raises(UserError, match="is damaged"):
            require_complete("out")


def test_ranks_take_rows_from_each_others_parts(encode, pictures, tmp_path):
    encode("set")
    (pictures / "00.bmp").unlink()
    Ranks(("data", "encode", pictures, "--output", tmp_path / "out", *ONE_PIXEL), 2).succeed()
    assert [row["codes"] for row in rows()] == [[number % 17] for number in range(1, 34)]


def test_files_that_were_away_are_encoded_later(cost, pictures, monkeypatch):
    stop_after(monkeypatch, 1, then=lambda: pictures.rename("away"))
    done = cost("list.csv", "--threads", 1)
    assert len(rows()) == done < 34
    Path("away").rename(pictures)
    assert cost("list.csv") == 34 - done
    assert_all_pictures("out")


def test_codes_outlive_their_files(encode, cost, pictures):
    (pictures / "05.bmp").rename("late.bmp")
    table = Path("list.csv").read_text()
    Path("list.csv").write_text(table.replace("grey 20", "a slip"))
    encode("list.csv")
    Path("list.csv").write_text(table)
    assert cost("list.csv") == 0
    shutil.rmtree(pictures)
    assert "complete already" in encode("list.csv")
    pictures.mkdir()
    Path("late.bmp").rename(pictures / "05.bmp")
    assert cost("list.csv") == 1
    assert_all_pictures("out")


def test_another_source_does_not_replace_the_codes(encode, pictures):
    encode("set")
    before = contents()
    for number in range(18):
        write_grey(pictures / f"{number:02d}.bmp", (number + 1) % 17)
    assert "source has now, for 18 of its 34 clips" in encode("set", status=2)
    assert contents() == before
    require_complete("out")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 4] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "flaw"),
    [
        (Path.unlink, "missing"),
        (lambda path: path.write_text(""), "damaged"),
        (flip_a_bit, "damaged"),
    ],
)
def test_a_lost_or_damaged_part_stops_training_until_it_is_made_again(cost, pictures, damage, flaw):
    cost("set")
    whole = contents()
    damage(Path("out/part-000004.parquet"))
    for source in ("out", "out/*.parquet", "list.csv, out", ["list.csv", {Path("out"): 2}]):
        with pytest.raises(UserError, match=f"part-000004.parquet is {flaw}"):
            require_complete(source)
    assert cost("set") == 2
    assert contents() == whole
    require_complete(["out", "list.csv", "hf://datasets/a/b", "x" * 5000])


def test_another_weight_in_the_encoder_is_refused(encode, pictures):
    shutil.copytree(GOLDEN / "ibq_vae", "model/vae")
    options = ("set", "--model", "model", "--height", 8, "--width", 8)
    encode(*options)
    weights = load_file(path := "model/vae/diffusion_pytorch_model.safetensors")
    codebook = weights["quantizer.embedding.weight"]
    codebook[len(codebook) // 2] += 1
    save_file(weights, path + ".new")
    Path(path + ".new").replace(path)
    assert "another model's encoder" in encode(*options, status=2)


def test_a_folder_keeps_its_way_of_taking_frames(encode, tmp_path):
    for name in "ab":
        write_greys(tmp_path / f"set/{name}.mp4", range(17))
    (tmp_path / "set/a.txt").write_text("x")
    encode("set", "--frames", 3, "--fps", 5)
    assert "with --fps 5.0, not 12" in encode("set", "--frames", 3, "--fps", 12, status=2)
    assert "at --fps 5." in encode("set", "--frames", 3, "--frame-stride", 1, status=2)
    (tmp_path / "set/b.txt").write_text("y")
    encode("set", "--frames", 3)
    assert [row["codes"] for row in rows()] == [[0, 5, 10]] * 2


def test_a_stored_folder_of_format_2_is_complete_with_a_moved_source(cost, pictures):
    shutil.copytree(GOLDEN / "finished-v2", "out")
    require_complete("out")
    assert cost("list.csv") == 0
    assert_all_pictures("out")


@pytest.fixture
def stopped(pictures):
    """The pictures' first two parts, as format 1 left them."""
    return Path(shutil.copytree(GOLDEN / "stopped-v1", ".out.partial"))


def test_a_draft_of_format_1_resumes_and_goes_on_counting_frames(encode, stopped):
    assert "with --frame-stride 2." in encode("set", "--fps", 12, status=2)
    before, said = contents(stopped), encode("set")
    assert "2 of 5 parts are done" in said and "begun by release 0.1" in said
    assert "Keeping --frame-stride 2" in said and "at a stride of 2" in said
    assert before.items() <= contents().items()
    assert "complete already" in encode(shutil.move("set", "moved"))
    assert "--frame-stride 2, not 1" in encode("moved", "--frame-stride", 1, status=2)
    assert_all_pictures("out")
    assert not stopped.exists()


def test_a_finished_folder_of_format_1_gets_the_file_that_it_lacked(cost, pictures):
    shutil.copytree(GOLDEN / "finished-v1", "out")
    require_complete("out")
    Path("out/part-000001.parquet").unlink()
    with pytest.raises(UserError, match="a part is missing"):
        require_complete("out")
    assert cost("list.csv", "--media", ".") == 8 + 1
    assert_all_pictures("out")


def test_format_1_resumes_in_a_folder_with_files_that_it_passed_over(cost, stopped, pictures):
    shutil.copy(pictures / "07.bmp", pictures / "0.jfif")
    for name in ("0.txt", "README.txt", "README.md"):
        (pictures / name).write_text("new")
    assert cost("set") == 34 - 16 + 1
    assert [row["codes"] for row in rows()] == [[7], *([number % 17] for number in range(34))]


def test_format_1_cannot_tell_which_rows_changed(encode, stopped, pictures):
    (pictures / "33.txt").write_text("another caption")
    assert "from other rows, captions or files" in encode("set", status=2)
    assert contents(stopped) == contents(GOLDEN / "stopped-v1")


def test_other_settings_and_a_second_writer_are_refused(encode, stopped):
    assert "--frames 1, not 2" in encode("set", "--frames", 2, status=2)
    shutil.copytree(GOLDEN / "ibq_vae", "other/vae")
    record = json.loads((stopped / "_encoding.json").read_text())
    (stopped / "_encoding.json").write_text(json.dumps(record | {"height": 2, "width": 2}))
    other = ("--model", "other", "--height", 2, "--width", 2)
    assert "another model's encoder" in encode("set", *other, status=2)
    with FileLock(stopped / ".lock"):
        assert "Another command is writing" in encode("set", status=2)
    assert len(list(stopped.glob("part-*"))) == 2
