"""The index cache: shared between ranks, and safe from kills, staleness and damage."""

import fcntl
import os
import random
import signal
import time

import pytest

from tokenstream import DataChangedError, FileError, Stream

from .support import (
    captions,
    clips,
    command,
    in_order,
    output_of,
    save,
    start_python,
    texts,
    write,
)


def indexes(cache):
    return {path: path.stat().st_ino for path in cache.rglob("*.index")}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_an_index_is_kept_in_the_cache_and_used_again(tmp_path, cache):
    path = write(tmp_path / "data/a.csv", clips(10))
    in_order(path, filter="id > 2")
    built = indexes(cache)
    assert len(built) == 2
    assert len(texts(path, filter="id > 2", columns=["score"], seed=4)) == 7
    assert indexes(cache) == built
    in_order(path, cache_dir=tmp_path / "elsewhere")
    assert len(indexes(tmp_path / "elsewhere")) == 1
    assert list(path.parent.iterdir()) == [path]


def test_ranks_that_start_together_read_each_file_once(tmp_path):
    if not os.access("/proc/self/io", os.R_OK):
        pytest.skip("needs Linux's I/O counters")
    for number in range(3):
        save(tmp_path / f"{number}.txt", ("word " * 200 + "\n") * 12_000)
    rank = """
        import sys, tokenstream
        def requested():
            return int(open("/proc/self/io").read().split()[1])
        print("ready", flush=True)
        sys.stdin.read()
        before = requested()
        print(tokenstream.Stream(sys.argv[1], batch_size=1).num_rows, requested() - before)
    """
    ranks = [start_python(rank, tmp_path) for _ in range(6)]
    for process in ranks:
        process.stdout.readline()
    for process in ranks:
        process.stdin.close()
        process.stdin = None
    rows, requested = zip(*(map(int, output_of(process).split()) for process in ranks), strict=True)
    assert set(rows) == {36_000}
    # A second build of any one file would add a third.
    assert 1 <= sum(requested) / sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.3


def test_a_rank_waits_for_the_builder_and_takes_over_if_it_goes(tmp_path, cache):
    path = write(tmp_path / "a.csv", clips(10))
    in_order(path)
    (index,) = indexes(cache)
    index.unlink()
    with index.with_suffix(".lock").open() as builder:
        fcntl.flock(builder, fcntl.LOCK_EX)

        def leave(done, total):
            assert builder.closed or not index.exists()
            builder.close()

        assert len(texts(path, progress=leave)) == 10
        assert builder.closed


def test_a_kill_while_indexing_leaves_nothing_in_the_way(tmp_path, cache):
    path = save(tmp_path / "a.txt", "a\n" * 4_000_000)
    builder = start_python(
        "import sys, tokenstream as t; t.Stream(sys.argv[1], batch_size=1)", path
    )
    wait_for(lambda: any(draft.stat().st_size for draft in cache.rglob("*.draft-*")))
    builder.kill()
    output_of(builder, -signal.SIGKILL)
    assert not indexes(cache)
    assert in_order(path).num_rows == 4_000_000
    assert not list(cache.rglob("*.draft-*"))


@pytest.mark.parametrize("suffix", ["csv", "csv.gz", "parquet"])
def test_a_stale_index_is_replaced_even_if_the_time_is_put_back(tmp_path, cache, suffix):
    path = write(tmp_path / f"a.{suffix}", clips(5, 1))
    assert texts(path) == captions(clips(5, 1))
    before = path.stat()
    time.sleep(0.02)  # File times advance in ticks.
    os.utime(write(path, clips(5, 3)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path) == captions(clips(5, 3))
    assert len(indexes(cache)) == 1


def flip_a_bit(content, rng):
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)


def cut_short(content, rng):
    del content[rng.randrange(len(content)) :]


def zero_a_stretch(content, rng):
    at = rng.randrange(len(content))
    content[at : at + 100] = bytes(len(content[at : at + 100]))


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "parquet"])
@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, zero_a_stretch])
def test_fuzz_a_damaged_cache_is_rebuilt_on_the_way(tmp_path, cache, suffix, damage):
    rng = random.Random(suffix)
    path = write(tmp_path / f"a.{suffix}", clips(120))

    def read():
        stream = Stream(path, batch_size=16, filter="score > 1")
        return [(batch.row_ids.tolist(), list(batch.text)) for batch in stream]

    expected = read()
    for _ in range(15):
        file = rng.choice(sorted([*cache.rglob("*.index"), *cache.rglob("*.rows")]))
        content = bytearray(file.read_bytes())
        damage(content, rng)
        file.unlink()
        file.write_bytes(content)
        assert read() == expected
    assert command("verify", path).status == 0


def test_removing_the_cache_does_not_disturb_a_stream(tmp_path, cache):
    stream = in_order(write(tmp_path / "a.csv.gz", clips(10)))
    for file in list(cache.rglob("*.*")):
        if file.is_file():
            file.unlink()
    assert next(stream).text == captions(clips(10))


def test_a_file_that_changes_under_a_stream_is_named(tmp_path):
    path = write(tmp_path / "a.csv", clips(10))
    stream = in_order(path)
    write(path, clips(10, 50))
    with pytest.raises(DataChangedError, match=r"a\.csv: the file changed"):
        next(stream)


def test_a_cache_that_cannot_be_written_names_its_setting(tmp_path):
    path = write(tmp_path / "a.csv", clips(1))
    with pytest.raises(FileError, match="choose another cache_dir"):
        in_order(path, cache_dir=path / "cache")
