"""What a saved state accepts and refuses."""

import json
import pickle
import shutil

import pytest

from tokenstream import DataChangedError, StateError, Stream

from .support import clips, row_ids, write


def state_after_a_batch(source, **options):
    stream = Stream(source, batch_size=4, **options)
    next(stream)
    return stream.state_dict(), row_ids(stream)


@pytest.fixture
def folder(tmp_path):
    for name in ("a.csv", "b.parquet", "c.jsonl.gz"):
        write(tmp_path / "data" / name, clips(20))
    return tmp_path / "data"


def test_a_moved_folder_resumes_with_another_cache(folder, tmp_path):
    state, rest = state_after_a_batch(folder, filter="score > 1")
    moved = shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    stream = Stream(moved, batch_size=4, filter="score > 1", cache_dir=tmp_path / "other")
    stream.load_state_dict(state)
    assert row_ids(stream) == rest


@pytest.mark.parametrize("name", ["a.csv", "b.parquet", "c.jsonl.gz"])
@pytest.mark.parametrize("filter", [None, "score > 1"])
def test_one_changed_letter_is_detected_and_its_file_named(folder, name, filter):
    state, _ = state_after_a_batch(folder, filter=filter)
    rows = clips(20)
    rows[13]["caption"] = "clap 13"
    write(folder / name, rows)
    with pytest.raises(DataChangedError, match=f"from: {name} has changed\n"):
        Stream(folder, batch_size=4, filter=filter).load_state_dict(state)


def test_new_missing_and_reordered_files_are_named(folder):
    state, _ = state_after_a_batch(folder)
    with pytest.raises(DataChangedError, match=r"c\.jsonl\.gz is in the place of a\.csv"):
        Stream(sorted(folder.iterdir(), reverse=True), batch_size=4).load_state_dict(state)
    (folder / "a.csv").unlink()
    write(folder / "d.csv", clips(1))
    write(folder / "e.csv", clips(1))
    with pytest.raises(DataChangedError, match=r"a\.csv is gone; d\.csv is new"):
        Stream(folder, batch_size=4).load_state_dict(state)


def test_the_state_of_many_files_is_small_and_narrows_a_change_down(tmp_path):
    for number in range(200):
        write(tmp_path / f"{number:03}.txt", clips(2))
    state, _ = state_after_a_batch(tmp_path)
    assert len(json.dumps(state)) < 4096
    write(tmp_path / "100.txt", clips(3))
    with pytest.raises(DataChangedError, match=r"one of 098\.txt to 104\.txt has changed"):
        Stream(tmp_path, batch_size=4).load_state_dict(state)


@pytest.mark.parametrize(
    "option", [{"seed": 1}, {"shuffle": False}, {"filter": "id > 3"}, {"holdout": 2}]
)
def test_a_setting_that_changes_the_order_is_named(folder, option):
    state, _ = state_after_a_batch(folder)
    with pytest.raises(StateError, match=f"this stream has {next(iter(option))}="):
        Stream(folder, batch_size=4, **option).load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 4}, "version 4; this release reads up to version 3"),
        ({"version": 0}, "version 0"),
        ({"version": "3"}, "version '3'"),
        ({"position": -1}, "position"),
        ({"position": "4"}, "position"),
        ({"settings": None}, "not a stream's state"),
    ],
)
def test_a_foreign_state_is_refused(folder, change, cause):
    state, _ = state_after_a_batch(folder)
    with pytest.raises(StateError, match=cause):
        Stream(folder, batch_size=4).load_state_dict(state | change)


def test_a_pickled_stream_goes_on_from_the_same_place(folder):
    stream = Stream(folder, batch_size=4)
    next(stream)
    assert row_ids(pickle.loads(pickle.dumps(stream))) == row_ids(stream) != []
