"""The index cache: shared between ranks, and safe from kills, staleness and damage."""

import fcntl
import os
import random
import shutil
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
    with index.with_suffix(".lock").open("w") as builder:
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


def rewrite(path):
    """As rsync does."""
    save(path.with_name(".new"), path.read_bytes()).replace(path)


TOUCHES = {
    "chmod": lambda path: path.chmod(0o664),
    "chown": lambda path: os.chown(path, os.getuid(), -1),
    "touch": lambda path: path.touch(),
    "link": lambda path: os.link(path, path.with_name(".link")),
    "rewrite": rewrite,
}


def touch(path, how="chmod"):
    before = path.stat().st_ctime_ns
    time.sleep(0.02)  # File times advance in ticks.
    TOUCHES[how](path)
    assert path.stat().st_ctime_ns != before


def entries(cache):
    return {*cache.rglob("*.index"), *cache.rglob("*.rows")}


@pytest.mark.parametrize("how", TOUCHES)
def test_a_second_job_removes_old_entries_only_once_nobody_reads_them(tmp_path, cache, how):
    path = write(tmp_path / "a.parquet", clips(10))
    first = in_order(path, filter="id > 2")
    old = entries(cache)
    touch(path, how)
    in_order(path, columns=["score"])
    new = entries(cache) - old
    assert entries(cache) == old | new
    assert next(first).text == captions(clips(7, 3))
    assert entries(cache) == old | new

    del first
    wait_for(lambda: not any((cache / "leases").iterdir()))
    in_order(path, columns=["score"])
    assert entries(cache) == new


def test_entries_stay_for_a_forked_worker_until_it_is_killed(tmp_path, cache):
    path = write(tmp_path / "a.csv.gz", clips(10))
    script = """
        import os, sys, tokenstream
        stream = tokenstream.Stream(sys.argv[1], batch_size=1)
        if worker := os.fork():
            del stream
            print(worker, flush=True)
            os.wait()
        else:
            sys.stdin.read()
    """
    parent = start_python(script, path)
    worker, old = int(parent.stdout.readline()), entries(cache)
    touch(path)
    in_order(path)
    assert old < entries(cache)
    os.kill(worker, signal.SIGKILL)
    parent.wait()
    output_of(parent)
    in_order(path)
    assert not old & entries(cache)
    assert not any((cache / "leases").iterdir())


def test_a_job_with_more_files_than_it_can_open_outlasts_a_chmod_and_a_deletion(tmp_path, cache):
    paths = [write(tmp_path / f"data/{n:03}.csv.gz", clips(2, 2 * n)) for n in range(100)]
    script = """
        import resource, sys, tokenstream
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        stream = tokenstream.Stream(sys.argv[1], batch_size=200, epochs=None, prefetch=1)
        while True:
            print({len(set(next(stream).text)) for _ in range(20)}, flush=True)
            if not sys.stdin.readline():
                break
    """
    job = start_python(script, tmp_path / "data")

    def carries_on():
        print(file=job.stdin, flush=True)
        return job.stdout.readline() == "{200}\n"

    assert job.stdout.readline() == "{200}\n"
    old = entries(cache)
    for path in paths:
        path.chmod(0o664)
    in_order(tmp_path / "data")
    assert carries_on()
    assert old < entries(cache)
    shutil.rmtree(cache)
    assert carries_on()
    output_of(job)


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet"])
def test_a_stream_rebuilds_a_deleted_cache_unless_the_data_has_changed(tmp_path, cache, suffix):
    path = write(tmp_path / f"a.{suffix}", clips(10))
    touched, changed = in_order(path), in_order(path)
    touch(path)
    shutil.rmtree(cache)
    assert next(touched).text == captions(clips(10))
    write(path, clips(10, 50))
    with pytest.raises(DataChangedError, match=rf"a\.{suffix} has changed"):
        next(changed)


@pytest.mark.parametrize("event", ["chmod", "deletion"])
def test_indexing_outlasts(tmp_path, cache, event):
    path = save(tmp_path / "a.txt", "a\n" * 2_000_000)
    script = "import sys, tokenstream as t; print(t.Stream(sys.argv[1], batch_size=1).num_rows)"
    builder = start_python(script, path)
    wait_for(lambda: any(cache.rglob("*.draft-*")))
    builder.send_signal(signal.SIGSTOP)
    if event == "chmod":
        touch(path)
        drafts = set(cache.rglob("*.draft-*"))
        in_order(path)
        assert set(cache.rglob("*.draft-*")) == drafts
    else:
        shutil.rmtree(cache)
    builder.send_signal(signal.SIGCONT)
    assert output_of(builder) == "2000000\n"


def test_a_damaged_index_takes_no_sound_one_with_it(tmp_path, cache):
    path = write(tmp_path / "a.csv", clips(10))
    in_order(path)
    (sound,) = indexes(cache)
    in_order(path, filter="id > 2")
    (filtered,) = indexes(cache).keys() - {sound}
    save(filtered, bytes(16) + filtered.read_bytes()[16:])
    with sound.open() as kept:
        assert texts(path, filter="id > 2") == captions(clips(7, 3))
        assert os.fstat(kept.fileno()).st_nlink == 1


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
