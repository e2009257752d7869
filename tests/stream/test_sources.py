"""From a source and arguments to files and rows."""

import os
import resource

import pytest

from tokenstream import DataError, FileError, SettingsError, Stream

from .support import TABLES, captions, clips, in_order, save, texts, word_tokenizer, write


@pytest.mark.parametrize("suffix", [*TABLES, "csv.zst", "tsv.gz", "txt", "txt.gz", "txt.zst"])
def test_every_format(tmp_path, suffix):
    assert texts(write(tmp_path / f"a.{suffix}", clips(100))) == captions(clips(100))


def test_folders_globs_and_lists_name_the_same_files(tmp_path):
    first, second = write(tmp_path / "a.csv", clips(3)), write(tmp_path / "b/c.txt", clips(3, 3))
    clutter = ["README.txt", "README.md", "LICENSE.txt", ".hidden.csv", "._a.csv", "~$a.csv"]
    for name in [*clutter, "_SUCCESS", "a.csv.crc", "dataset_info.json", "b/.DS_Store"]:
        save(tmp_path / name, "caption\nnot data\n")
    write(tmp_path / ".cache/d.csv", clips(1))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert texts(tmp_path) == captions(clips(6))
    (tmp_path / "b/loop").unlink()
    globs = [f"{tmp_path}/*", f"{tmp_path}/**/*", [f"{tmp_path}/*.csv", second.parent]]
    for source in [*globs, f"{first}, {second}", [first, str(second)]]:
        assert texts(source) == captions(clips(6)), source


def test_a_name_may_hold_commas_brackets_and_any_bytes(tmp_path):
    for name in ("a, b [1].csv", os.fsdecode(b"caf\xe9.csv")):
        assert texts(str(write(tmp_path / name, clips(2)))) == captions(clips(2))


def test_the_format_of_an_unusual_name_must_be_given(tmp_path):
    path = save(tmp_path / "prompts.list", "a cat\n")
    with pytest.raises(DataError, match=r"prompts\.list.*set format"):
        texts(path)
    assert texts(path, format="text") == ["a cat"]


def test_more_files_than_may_be_open(tmp_path):
    for number in range(300):
        write(tmp_path / f"{number:03}.txt", clips(2, 2 * number))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert sorted(texts(tmp_path, shuffle=True)) == sorted(captions(clips(600)))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_sources_without_rows_say_why(tmp_path):
    for source in (tmp_path / "absent.csv", f"{tmp_path}/*.csv", tmp_path):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            texts(source)
    with pytest.raises(DataError, match=r"has no rows left: 1 empty, 1 filtered"):
        texts(save(tmp_path / "a.csv", "id,caption\n1,\n2,cat\n"), filter="id > 2")
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(FileError, match="pipe"):
        texts(tmp_path / "pipe.csv")


def test_empty_shards_are_harmless(tmp_path):
    save(tmp_path / "a.csv", "")
    save(tmp_path / "b.csv", "id,caption\n")
    save(tmp_path / "c.jsonl", "\n")
    write(tmp_path / "d.csv", clips(3))
    assert texts(tmp_path, columns=["score"], filter="score > 0") == ["clip 1", "clip 2"]


def test_a_row_id_leads_back_to_its_line(tmp_path):
    save(tmp_path / "a.csv", 'id,caption\n1,"two\nlines"\n\n2,cat\n')
    write(tmp_path / "b.parquet", clips(2))
    stream = in_order(tmp_path)
    places = [stream.locate(row).removeprefix(f"{tmp_path}/") for row in next(stream).row_ids]
    assert places == ["a.csv, line 2", "a.csv, line 5", "b.parquet, row 1", "b.parquet, row 2"]


@pytest.mark.parametrize(
    "option",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"rank": 1},
        {"epochs": 0},
        {"shuffle": "no"},
        {"padding_side": "top"},
        {"columns": "score"},
        {"columns": None},
        {"progress": True},
        {"holdout": 5},
        {"holdout": 6},
        {"split": "holdout"},
        {"delimiter": "::"},
        {"encoding": "klingon"},
        {"format": "xlsx"},
        {"threads": 0},
        {"max_length": 8},
        {"prefix": "a "},
        {"add_special_tokens": True},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(tmp_path, option):
    with pytest.raises(SettingsError, match=next(iter(option))):
        Stream(write(tmp_path / "a.csv", clips(5)), **{"batch_size": 2, **option})


@pytest.mark.parametrize("weight", [0, -1, float("nan"), "1"])
def test_a_wrong_weight_is_refused(tmp_path, weight):
    with pytest.raises(SettingsError, match=r"weight of .*a\.csv"):
        texts({write(tmp_path / "a.csv", clips(5)): weight})


def test_an_empty_batch_has_the_usual_shapes(tmp_path):
    options = {"tokenizer": word_tokenizer(tmp_path / "t.json"), "max_length": 5, "columns": ["id"]}
    (batch,) = in_order(write(tmp_path / "a.csv", clips(1)), rank=1, world_size=2, **options)
    assert batch.input_ids.shape == batch.attention_mask.shape == (0, 5)
    assert batch.text == []
    assert batch.columns["id"].dtype == batch.row_ids.dtype == "int64"


def test_a_recursive_glob_passes_over_the_folders_that_a_folder_does(tmp_path):
    write(tmp_path / "_raw/day/a.csv", clips(2))
    write(tmp_path / "_raw/_temporary/0/a.csv", clips(2, 5))
    assert texts(tmp_path / "_raw/**/*.csv") == captions(clips(2))
