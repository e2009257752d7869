"""What many files or many columns cost, counted in maps, files and calls."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenstream import SettingsError, Stream, _data
from tokenstream._filter import SqlFilter

from .support import captions, clips, in_order, row_ids, save, texts, write

MAPS = Path("/proc/self/maps")
needs_linux = pytest.mark.skipif(not MAPS.exists(), reason="counts Linux's memory maps")


def maps_of(cache):
    return MAPS.read_text().count(str(cache))


@needs_linux
def test_small_files_take_no_maps_and_little_of_the_cache(tmp_path, cache):
    for number in range(200):
        write(tmp_path / f"data/{number:03}.csv", clips(3, 3 * number))
    stream = Stream(tmp_path / "data", batch_size=600)
    assert sorted(next(stream).text) == sorted(captions(clips(600)))
    assert maps_of(cache) == 0
    # A folder, an index, and the mark of this host.
    assert len(list(cache.glob("indexes/*/*"))) + len(list(cache.glob("indexes/*/*/*"))) == 600


@needs_linux
def test_indexes_are_read_without_maps_once_those_run_out(tmp_path, cache):
    # Each mention of the file opens its index anew.
    filler = _data.Request(
        write(tmp_path / "filler.csv", clips(40)),
        _data.ReadOptions(),
        filter=None,
        cache_dir=None,
        threads=1,
    )
    filler.sources[0].files *= 33_000
    held = _data.Data(filler)
    assert 32_000 < (before := maps_of(cache)) <= 32_768

    paths = [write(tmp_path / "a.csv", clips(90)), write(tmp_path / "b.parquet", clips(90, 90))]
    stream = Stream(paths, batch_size=7, filter="id % 2 = 1")
    assert maps_of(cache) == before
    assert sorted(row_ids(stream)) == list(range(1, 180, 2))
    assert stream.locate(5).endswith("a.csv, line 7")

    interrupted = in_order(paths[0], batch_size=90)
    for index in cache.rglob("*.index"):
        index.unlink()
    assert next(interrupted).text == captions(clips(90))

    del held
    stream = in_order(paths[0])
    assert maps_of(cache) == 1


def test_too_many_files_are_refused(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(_data, "MAX_FILES", 2)
    with pytest.raises(SettingsError, match="has 3 files, and the limit is 2"):
        in_order([write(tmp_path / f"{number}.csv", clips(1, number)) for number in range(3)])
    assert not list(cache.rglob("*.index"))


def test_small_files_share_calls_of_the_filter(tmp_path, monkeypatch):
    calls, keep = [], SqlFilter.keep

    def counted(self, batch):
        calls.append(len(batch))
        return keep(self, batch)

    monkeypatch.setattr(SqlFilter, "keep", counted)
    folder = tmp_path / "data"
    for number in range(60):
        write(folder / f"{number:02}.{'csv' if number < 30 else 'parquet'}", clips(3, 3 * number))
    save(folder / "15-empty.csv", "id,caption,score\n")
    narrow = pa.table({"caption": ["clip 181"], "id": pa.array([181], pa.int16())})
    pq.write_table(narrow, folder / "60.parquet")
    wanted = captions(clips(184))[1::4]
    assert texts(folder, filter="id % 4 = 1") == wanted
    assert calls == [180, 1]

    write(folder / "31-new.csv", clips(1, 1000))
    assert texts(folder, filter="id % 4 = 1") == wanted
    assert calls == [180, 1, 1]


def test_a_wide_file_can_be_asked_for_all_its_columns(tmp_path):
    names = [f"Column {number}" for number in range(3000)]
    save(tmp_path / "a.csv", f"caption,{','.join(names)}\nfox,{','.join(map(str, range(3000)))}\n")
    (batch,) = in_order(tmp_path / "a.csv", columns=[name.lower() for name in names])
    assert [batch.columns[name.lower()][0] for name in names] == list(range(3000))
