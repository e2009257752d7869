"""`s3://` sources, on a real S3 server behind a proxy that fails when told to."""

import json
import os
import re
import shutil
import sys
import threading
import uuid

import pytest

from tokenstream import (
    DataChangedError,
    DataError,
    FileError,
    SettingsError,
    Stream,
    _remote,
    fetch,
)

from .servers import Server, proxy_to
from .support import (
    captions,
    clips,
    command,
    in_order,
    output_of,
    save,
    start_python,
    texts,
    word_tokenizer,
    write,
)


@pytest.fixture(scope="module")
def moto_port():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


class Bucket:
    def __init__(self, proxy):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.proxy, self.name = proxy, uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self.backend.create_bucket(self.name, "us-east-1")

    def put(self, key, content):
        self.backend.put_object(self.name, key, content)
        return f"{self.url}/{key}"

    def upload(self, folder):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.put(str(path.relative_to(folder)), path.read_bytes())


@pytest.fixture
def bucket(moto_port, monkeypatch):
    with Server(proxy_to(moto_port)) as proxy:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        settings = {
            "ENDPOINT_URL": proxy.url,
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield Bucket(proxy)


def table(rows):
    return "\n".join(["caption", *captions(rows)]).encode()


def test_remote_files_give_the_rows_and_state_of_a_local_copy(tmp_path, bucket):
    names = ["a-b.csv", "a/lang=de/é 1.parquet", "a.csv.gz", "[x],y/c.csv"]
    for number, name in enumerate(names):
        write(tmp_path / name, clips(3, 3 * number))
    write(tmp_path / "a/_temporary/0.csv", clips(1))
    save(tmp_path / "README.txt", "not data")
    bucket.upload(tmp_path)
    bucket.put("a/", b"")

    def sources(root):
        patterns = ["", "/", "/a", "/**/*.csv", "/a*", "/[x],y/*.csv", "/a/*/?*.parquet"]
        yield from (f"{root}{pattern}" for pattern in patterns)
        yield f"{root}/a-b.csv,{root}/a"
        yield {f"{root}/a": 3, (f"{root}/a-b.csv", tmp_path / "a.csv.gz"): 1}

    for remote, local in zip(sources(bucket.url), sources(tmp_path), strict=True):
        theirs, ours = Stream(remote, batch_size=5), Stream(local, batch_size=5)
        assert next(theirs).text == next(ours).text, remote
        assert theirs.state_dict() == ours.state_dict(), remote
    assert len(bucket.proxy.downloads) == len(names)
    assert len(texts(f"{bucket.url}/a", filter="lang = 'de'")) == 3
    assert in_order(f"{bucket.url}/a").locate(0).endswith("/a/lang=de/é 1.parquet, row 1")


def test_every_command_takes_a_url_and_a_prepared_folder_stays_prepared(tmp_path, bucket):
    raw, shards = bucket.put("raw.csv", table(clips(20))), f"{bucket.url}/shards"
    tokenizer = word_tokenizer(tmp_path / "t.json")
    options = ["--shards", 2, "--tokenizer", tokenizer]
    assert command("prepare", raw, "-o", tmp_path / "up/shards", *options).status == 0
    assert "on this machine" in command("prepare", raw, "-o", shards).err
    bucket.upload(tmp_path / "up")
    for name in ("index", "inspect", "verify"):
        assert "20 rows in 2 files" in command(name, shards).out
    assert command("cat", shards).out == command("cat", tmp_path / "up/shards").out
    other = word_tokenizer(tmp_path / "other.json", ["<pad>", "<unk>"])
    with pytest.raises(ValueError, match="prepared with another tokenizer"):
        in_order(shards, tokenizer=other)

    bucket.put("shards/shard-00001-of-00002.parquet", b"cut short")
    with pytest.raises(DataError, match="it has 9 bytes, but the manifest says"):
        in_order(shards)
    bucket.backend.delete_object(bucket.name, "shards/shard-00001-of-00002.parquet")
    with pytest.raises(FileError, match=f"{shards}/shard-00001.*it is missing"):
        in_order(shards)


def test_an_empty_object_does_not_hide_the_folder_that_it_marks(bucket):
    bucket.put("set/train", b"")
    bucket.put("set/train/a.csv", table(clips(2)))
    for source in ("set", "set/train", "set/train/", "set/train/*.csv", "set/*/a.csv"):
        assert texts(f"{bucket.url}/{source}") == captions(clips(2)), source
    assert fetch(bucket.put("set/empty.txt", b"")).read_bytes() == b""


def test_a_listing_of_more_than_one_page(bucket):
    for number in range(1005):
        bucket.put(f"d/{number:04}.jpg", b"")
    bucket.put("d/0000.csv", table(clips(2)))
    bucket.put("d/last.csv", table(clips(2, 2)))
    assert texts(f"{bucket.url}/d") == texts(f"{bucket.url}/d/*.csv") == captions(clips(4))


@pytest.mark.parametrize("fault", ["drop", 503])
def test_a_passing_fault_is_retried(bucket, fault):
    bucket.proxy.faults += [fault]
    assert texts(bucket.put("a.csv", table(clips(50)))) == captions(clips(50))
    assert len(bucket.proxy.downloads) == 2


def test_a_failed_download_goes_on_from_where_it_stopped(bucket, monkeypatch):
    monkeypatch.setattr(_remote, "CHUNK_BYTES", 100)
    content = table(clips(40))
    url, reports = bucket.put("a.csv", content), []
    bucket.proxy.faults += [None, None, 403]
    with pytest.raises(FileError, match=f"{url}: Forbidden"):
        fetch(url)
    bucket.proxy.downloads.clear()
    assert fetch(url, progress=lambda *report: reports.append(report)).read_bytes() == content
    assert bucket.proxy.downloads[0][1] == "bytes=200-299"
    assert reports[-1] == (len(content), len(content))


def test_what_is_missing_is_named(bucket):
    bucket.put("a.csv", table(clips(1)))
    for url in (f"{bucket.url}/b.csv", f"{bucket.url}/b/*.csv", "s3://no-such-bucket/a.csv"):
        with pytest.raises(FileNotFoundError, match=r"no (such|data) file") as raised:
            texts(url)
        assert raised.value.path == url


def test_a_right_to_one_folder_is_enough(bucket):
    bucket.put("ours/a.csv", table(clips(2)))
    forward = bucket.proxy.answer

    def answer(request):
        return forward(request) if re.search("ours(/|%2F)", request.path) else (403, {}, b"")

    bucket.proxy.answer = answer
    assert texts(f"{bucket.url}/ours") == texts(f"{bucket.url}/ours/*.csv") == captions(clips(2))
    with pytest.raises(FileError, match="Forbidden"):
        texts(f"{bucket.url}/theirs")


def test_a_changed_object_is_noticed_and_spares_the_job_that_reads_the_old_one(bucket):
    url = bucket.put("a.csv", table(clips(80, 10)))
    running = in_order(url)
    bucket.put("a.csv", table(clips(80, 11)))
    later = in_order(url, batch_size=100)
    assert next(later).text == captions(clips(80, 11))
    assert [text for batch in running for text in batch.text] == captions(clips(80, 10))
    with pytest.raises(DataChangedError, match=r"a\.csv has changed"):
        later.load_state_dict(running.state_dict())


def test_two_versions_are_never_spliced(bucket, monkeypatch):
    monkeypatch.setattr(_remote, "CHUNK_BYTES", 400)
    url = bucket.put("a.csv", table(clips(80, 10)))
    bucket.proxy.faults += [None, lambda: bucket.put("a.csv", table(clips(80, 11)))]
    with pytest.raises(DataChangedError, match="changed while it was being downloaded"):
        texts(url)
    assert texts(url) == captions(clips(80, 11))


def test_eight_ranks_share_out_the_files_and_fetch_each_once(bucket):
    for number in range(12):
        bucket.put(f"{number:02}.csv", table(clips(2, 2 * number)))
    # No download ends until eight have begun, which one rank's one thread cannot bring about.
    meeting = threading.Barrier(8, timeout=100)
    bucket.proxy.faults += [meeting.wait] * 8
    code = """
        import json, multiprocessing, sys, s3fs, tokenstream
        def first_batch(rank):
            options = {"batch_size": 3, "threads": 1, "rank": rank, "world_size": 8}
            return list(next(tokenstream.Stream(sys.argv[1], **options)).text)
        with multiprocessing.get_context("fork").Pool(8) as ranks:
            print(json.dumps(sum(ranks.map(first_batch, range(8), chunksize=1), [])))
    """
    rows = json.loads(output_of(start_python(code, bucket.url)))
    assert sorted(rows) == sorted(captions(clips(24)))
    assert len(bucket.proxy.downloads) == 12
    assert not meeting.broken


def test_a_download_is_taken_over_from_a_process_that_is_killed(bucket):
    url, began = bucket.put("a.csv", table(clips(5))), threading.Event()
    bucket.proxy.faults += [lambda: (began.set(), first.wait())]
    first = start_python(
        "import sys, tokenstream; tokenstream.Stream(sys.argv[1], batch_size=1)", url
    )
    assert began.wait(100)
    assert fetch(url, progress=lambda *_: first.kill()).read_bytes() == table(clips(5))


def test_a_name_cannot_lead_out_of_the_cache(tmp_path, bucket):
    cache = tmp_path / "a/b/c/d/cache"
    path = fetch(bucket.put("x/../../../../../out.csv", b"rows"), cache_dir=cache)
    assert path.read_bytes() == b"rows"
    assert path.resolve().is_relative_to(cache / "remote")


def test_more_than_the_disk_holds_is_refused_before_any_download(bucket, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(FileError, match="21 bytes must be downloaded, and 10 are free") as raised:
        texts(bucket.put("a.csv", table(clips(2))))
    assert (raised.value.option, bucket.proxy.downloads) == ("cache_dir", [])


def test_keys_in_the_url_are_refused_unseen(bucket):
    with pytest.raises(SettingsError, match=f"^{bucket.url}/a.csv: give credentials in the env"):
        texts(f"s3://key:sec/ret@{bucket.name}/a.csv")


@pytest.mark.parametrize(
    ("scheme", "module", "extra"),
    [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gs"), ("https", "aiohttp", "http")],
)
def test_a_missing_driver_names_its_extra(bucket, monkeypatch, scheme, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(FileError, match=rf"pip install 'tokenstream-trainer\[{extra}\]'"):
        texts(f"{scheme}://{bucket.proxy.url.removeprefix('http://')}/a.csv")
