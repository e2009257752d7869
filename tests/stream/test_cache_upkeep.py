"""What the cache keeps, who can read it, and `tokenstream cache`."""

import os
import shutil
import stat
import tempfile
import time
from pathlib import Path

import pytest

from tokenstream import CodeStream, _web, fetch, pinned_versions

from .servers import Server, website
from .support import FIXTURES, captions, clips, command, output_of, save, start_python, texts, write


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_web, "WAITS", ())
    write(tmp_path / "a.parquet", clips(9))
    with Server(website(tmp_path)) as server:
        yield server


def job(source):
    """A process that has opened a stream, and reads it once its input is closed."""
    code = """
        import sys, tokenstream
        stream = tokenstream.Stream(sys.argv[1], batch_size=99, shuffle=False)
        print(flush=True)
        sys.stdin.read()
        print(next(stream).text[0])
    """
    process = start_python(code, source)
    process.stdout.readline()
    return process


def files(cache, pattern):
    return [path for path in cache.rglob(pattern) if path.is_file()]


@pytest.fixture
def public_folder():
    """Unlike `tmp_path`, everyone may enter it."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(umask)


def modes(cache, *patterns):
    found = (path for pattern in patterns for path in files(cache, pattern))
    return {stat.S_IMODE(path.stat().st_mode) for path in found}


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [(0o644, 0o755, 0o644), (0o600, 0o755, 0o600), (0o644, 0o700, 0o600), (0o644, 0o750, 0o640)],
)
def test_a_copy_is_as_private_as_its_source(public_folder, cache, file_mode, folder_mode, expected):
    path = write(public_folder / "a.csv.gz", clips(9))
    texts(path)
    path.chmod(file_mode)
    public_folder.chmod(folder_mode)
    # The first stream's threads end in their own time.
    while any((cache / "leases").iterdir()):
        time.sleep(0.001)
    texts(path, filter="id > 2")
    assert modes(cache / "indexes", "*") == {expected}


def test_a_shards_index_is_as_private_as_its_labels(public_folder, cache):
    data = shutil.copytree(FIXTURES.parent / "codebook-tts/data", public_folder / "data")
    for path in [data, *data.rglob("*")]:
        path.chmod(0o600 if path.suffix == ".jsonl" else 0o755)
    CodeStream(data / "data.lst", root=public_folder, batch_size=1)
    assert modes(cache, "*.samples") == {0o600}


def test_downloads_and_their_indexes_are_private(site, public_folder):
    (public_folder / "remote").mkdir()
    texts(f"{site.url}/a.parquet", cache_dir=public_folder)
    assert stat.S_IMODE((public_folder / "remote").stat().st_mode) == 0o700
    assert modes(public_folder, "*.parquet", "*.rows", "*.json") == {0o600}


@pytest.mark.parametrize("damage", [lambda bytes: bytes[:-1], lambda bytes: bytes[::-1]])
def test_a_short_or_damaged_copy_is_downloaded_again(tmp_path, site, damage):
    url, content = f"{site.url}/a.parquet", (tmp_path / "a.parquet").read_bytes()
    copy = fetch(url)
    before = copy.stat()
    time.sleep(0.02)  # File times advance in ticks.
    copy.touch()
    assert (fetch(url), len(site.downloads)) == (copy, 1)
    time.sleep(0.02)
    os.utime(save(copy, damage(content)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fetch(url).read_bytes() == content


def test_a_copy_from_before_records_is_kept_unless_it_is_short(site, cache):
    url = f"{site.url}/a.parquet"
    content = fetch(url).read_bytes()
    for downloads, held in [(1, content), (2, content[:-1])]:
        save(fetch(url), held)
        shutil.rmtree(cache / "remote/records")
        assert (fetch(url).read_bytes(), len(site.downloads)) == (content, downloads)


def test_an_old_version_goes_by_itself_once_its_last_reader_has_ended(tmp_path, site, cache):
    url = f"{site.url}/a.parquet"
    running = job(url)
    write(tmp_path / "a.parquet", clips(9, 1))
    assert texts(url) == captions(clips(9, 1))
    assert len(files(cache, "a.parquet")) == len(files(cache, "*.rows")) == 2
    assert output_of(running) == "clip 0\n"
    kept = fetch(url)
    assert (files(cache, "a.parquet"), len(files(cache, "*.rows"))) == ([kept], 1)


def test_an_unknown_kind_of_signature_leaves_one_copy(site, cache):
    output_of(job(f"{site.url}/a.parquet?pass=1"))
    kept = fetch(f"{site.url}/a.parquet?pass=2")
    assert files(cache, "a.parquet") == [kept]


def test_an_abandoned_download_goes_after_three_days(tmp_path, site, cache):
    write(tmp_path / "b.csv", clips(99))
    site.faults += ["drop"]
    code = """
        import sys, tokenstream, tokenstream._web
        tokenstream._web.WAITS = ()
        tokenstream.fetch(sys.argv[1])
    """
    output_of(start_python(code, f"{site.url}/b.csv"), status=1)
    (part,) = files(cache, "*.part")
    for days in (2, 4):
        os.utime(part, (0, time.time() - days * 86400))
        fetch(f"{site.url}/a.parquet")
        assert part.exists() == (days == 2)


@pytest.mark.parametrize("versions", [True, False])
def test_pinned_versions_outlast_a_change_and_ask_nothing_more(tmp_path, site, versions):
    site.answer = website(tmp_path, versions=versions)
    with pinned_versions():
        first = texts(f"{site.url}/*.parquet")
        write(tmp_path / "a.parquet", clips(3, 20))
        write(tmp_path / "b.parquet", clips(3, 23))
        site.requests.clear()
        assert (texts(f"{site.url}/*.parquet"), site.requests) == (first, [])
    assert texts(f"{site.url}/*.parquet") == captions(clips(6, 20))


def test_a_full_disk_is_not_blamed_on_the_server(tmp_path, site, cache):
    save(tmp_path / "b.txt", "a cat\n" * 50_000)
    code = """
        import resource, sys, tokenstream.cli
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        tokenstream.cli.main()
    """
    process = start_python(code, "index", f"{site.url}/b.txt")
    message = process.communicate()[1]
    assert message.startswith(f"error: cannot write the cache at {cache}/remote: ")
    assert message.endswith("File too large; choose another --cache-dir\n")


def test_the_command_shows_prunes_and_clears_but_spares_running_jobs(tmp_path, site, cache):
    paths = {name: write(tmp_path / f"{name}.csv.gz", clips(9)) for name in "bcde"}
    for source in [f"{site.url}/a.parquet", paths["b"], paths["c"], paths["d"]]:
        output_of(job(source))
    running = job(paths["e"])
    paths["c"].unlink(), paths["e"].unlink()
    time.sleep(0.02)
    write(paths["d"], clips(3))
    other = write(cache / "notes/mine.csv", clips(1))

    def shown(*options):
        lines = [line for line in command("cache", *options).out.splitlines() if "  " in line]
        return sorted(
            " ".join(line.replace(line.split()[-1], Path(line).name).split()[2:]) for line in lines
        )

    current = ["download current a.parquet", "index current a.parquet", "index current b.csv.gz"]
    in_use = ["index in use e.csv.gz"]
    assert shown() == [*current, *in_use, "index outdated c.csv.gz", "index outdated d.csv.gz"]
    assert shown("--prune") == [*current, *in_use]
    assert len(files(cache, "*.rows")) == 3
    assert shown("--clear") == in_use
    assert (len(files(cache, "*.rows")), files(cache, "a.parquet"), other.exists()) == (1, [], True)
    assert output_of(running) == "clip 0\n"


def test_the_command_spares_a_fetched_file_and_makes_no_cache(tmp_path, site):
    copy = fetch(f"{site.url}/a.parquet")
    assert "in use" in command("cache", "--clear").out.splitlines()[1]
    assert copy.exists()
    assert "holds 0 bytes" in command("cache", "--clear", "--cache-dir", tmp_path / "none").out
    assert not (tmp_path / "none").exists()
