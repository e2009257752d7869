"""Which files a folder or glob gives, and what is said about the rest."""

import gzip
import os
import tempfile
from pathlib import Path

import pytest

from tokenstream import DataError, FileError
from tokenstream._sources import find_sources

from .support import captions, clips, command, in_order, save, texts, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "name",
    [
        "b.json",
        "b.json.gz",
        "data-00000-of-00002.arrow",
        "part-00000",
        "a.csv.1",
        "b.jsonl-00001-of-00002",
        "b.parquet.gzip",
        "b.csv.zip",
        "_b.csv",
        "readme_pairs.jsonl",
    ],
)
def test_a_shard_that_is_left_out_is_named(tmp_path, name):
    write(tmp_path / "a.csv", clips(2))
    save(tmp_path / name, "rows")
    for source in (tmp_path, tmp_path / "*", tmp_path / "**"):
        with pytest.warns(UserWarning, match=f"left out {tmp_path / name},") as caught:
            assert texts(source) == captions(clips(2))
        assert caught[0].filename.endswith("support.py")
    assert texts(tmp_path / "a*.csv") == captions(clips(2))
    assert f"warning: {tmp_path}: left out {tmp_path / name}," in command("index", tmp_path).err


def test_sidecars_and_media_pass_in_silence(tmp_path):
    write(tmp_path / "a.csv", clips(2))
    (tmp_path / "clips").mkdir()
    about = ["dataset_info.json", "state.json", "a_stats.json", "a.json", "a.tar", "a.csv.md5"]
    for name in [*about, "LICENSE", "load.py", "clips/1.MP4", "clips/1.json", "clips/2.jpg"]:
        save(tmp_path / name, "{}")
    assert texts(tmp_path) == captions(clips(2))


def test_compressed_json_shards_beside_other_data_must_be_named(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.json.gz", gzip.compress(b'{"caption": "%s"}\n' % name.encode()))
    with pytest.raises(FileError, match=r"a glob can name others, such as a\.json\.gz"):
        texts(tmp_path)
    save(tmp_path / "c.jsonl", '{"caption": "c"}\n')
    for source in (tmp_path, tmp_path / "*.json*"):
        with pytest.raises(DataError, match=r"2 files such as a\.json\.gz .* \*\.json\.gz"):
            texts(source)
    assert texts([tmp_path / "*.json.gz", tmp_path / "*.jsonl"]) == ["a", "b", "c"]


def test_a_compression_that_cannot_be_read_is_refused_unless_it_is_a_copy(tmp_path):
    write(tmp_path / "a.csv", clips(2))
    save(tmp_path / "a.csv.bz2", "")
    assert texts(tmp_path) == captions(clips(2))
    save(tmp_path / "b.csv.xz", "")
    for source in (tmp_path, tmp_path / "b*"):
        with pytest.raises(DataError, match=r"b\.csv\.xz: only gzip and zstd"):
            texts(source)


@pytest.mark.parametrize("how", ["link", "hard link", "folder link", "gz", "zst"])
def test_a_folder_or_glob_gives_each_file_once(tmp_path, how):
    original = write(tmp_path / "a/a.csv", clips(2))
    again = tmp_path / "a/b.csv"
    if how == "link":
        again.symlink_to(original)
    elif how == "hard link":
        os.link(original, again)
    elif how == "folder link":
        (tmp_path / "latest").symlink_to(original.parent)
        again = tmp_path / "latest/a.csv"
    else:
        again = write(tmp_path / f"a/a.csv.{how}", clips(2))
    for source in (tmp_path, tmp_path / "**/*.csv*"):
        with pytest.warns(UserWarning, match=f"left out {again}, which repeats {original}"):
            assert texts(source) == captions(clips(2))
    with pytest.warns(UserWarning, match="is read twice"):
        assert texts([original, again]) == captions(clips(2)) * 2


def test_naming_a_file_again_repeats_it(tmp_path):
    path = write(tmp_path / "a.csv", clips(2))
    for source in ([path, path], f"{path},{path}", [tmp_path, tmp_path]):
        assert texts(source) == captions(clips(2)) * 2
    assert in_order({path: 1, tmp_path: 1}).state_dict()["files"] == 2
    with pytest.warns(UserWarning, match=r"a\.csv is read twice, through .*a\* and .*\*\.csv"):
        assert texts([tmp_path / "a*", tmp_path / "*.csv"]) == captions(clips(2)) * 2


@pytest.mark.parametrize("folder", ["[DATA]", "mode=a,skip=2", "a, b,c/[x],y"])
def test_a_glob_below_a_folder_with_signs_in_its_name(tmp_path, monkeypatch, folder):
    write(tmp_path / folder / "a.csv", clips(2))
    # What the name would mean as a pattern or a list.
    write(tmp_path / "D/a.csv", clips(1, 50))
    write(tmp_path / "mode=a/a.csv", clips(1, 60))
    other = write(tmp_path / "other.csv", clips(1, 2))
    assert texts(f"{tmp_path / folder}/*.csv") == captions(clips(2))
    assert texts(f"{tmp_path / folder}/*.csv, {other}") == captions(clips(3))
    assert texts(f"{tmp_path}/[CD]/a.csv") == ["clip 50"]
    monkeypatch.chdir(tmp_path / folder)
    assert texts("*.csv") == captions(clips(2))


def test_the_missing_item_of_a_comma_list_is_named(tmp_path):
    path = write(tmp_path / "a.csv", clips(2))
    with pytest.raises(FileError) as raised:
        texts(f"{path},{tmp_path}/b.csv")
    assert raised.value.path == f"{tmp_path}/b.csv"


@pytest.mark.parametrize("pattern", ["*/a.csv", "*/*.csv", "**/*.csv"])
def test_a_glob_names_the_folder_that_it_may_not_read(pattern):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        readable, locked = (write(folder / part / "a.csv", clips(1)) for part in "ab")
        folder.chmod(0o755)
        locked.parent.chmod(0)
        os.seteuid(user or 65534)  # Root may read anything.
        try:
            with pytest.warns(UserWarning, match=f"left out {locked.parent}.*may not be read"):
                (source,) = find_sources(folder / pattern, cache_dir=folder)
        finally:
            os.seteuid(user)
    assert source.files == [readable]


def test_a_broken_link_is_a_missing_shard(tmp_path):
    write(tmp_path / "a.csv", clips(2))
    (tmp_path / "b.csv").symlink_to("gone.csv")
    for source in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(FileError, match=r"b\.csv is a link to nothing"):
            texts(source)


def test_the_beginning_of_a_compressed_file_does_not_hide_the_rest(tmp_path):
    lines = [b"%090d\n" % number for number in range(30_000)]
    save(tmp_path / "a.txt", b"".join(lines[:20_000]))
    save(tmp_path / "a.txt.gz", gzip.compress(b"".join(lines), 1))
    with pytest.warns(UserWarning, match="differ, so both are read"):
        assert in_order(tmp_path).num_rows == 50_000
