"""`http(s)://`, `hf://` and `gs://` sources, on servers that the tests start."""

import base64
import json
import logging
import os
import pickle
import re
import shutil
import ssl
import traceback

import pytest

from tokenstream import CodeStream, DataError, FileError, _web, fetch, redact

from .servers import Server, google_storage, hub, website
from .support import (
    FIXTURES,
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


@pytest.fixture(autouse=True)
def direct_and_impatient(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_web, "WAITS", (0, 0))


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(["a b.csv", "a/lang=é/b.parquet", "c.csv.gz"]):
        write(tmp_path / "data" / name, clips(30, 30 * number))
    save(tmp_path / "data/README.md", "not data")
    return tmp_path / "data"


@pytest.fixture
def site(folder):
    with Server(website(folder)) as server:
        yield server


PATTERNS = ["", "/a", "/a b.csv", "/*.csv*", "/**/*.parquet"]


def what_is_read(root, patterns=PATTERNS):
    return [[texts(f"{root}{end}"), in_order(f"{root}{end}").state_dict()] for end in patterns]


def what_a_new_process_reads(*sources):
    """The drivers read their settings from the environment once, as they are imported."""
    code = """
        import json, sys, tokenstream
        def read(source):
            try:
                stream = tokenstream.Stream(source, batch_size=100, shuffle=False)
            except FileNotFoundError as error:
                return error.path
            state = stream.state_dict()
            return [list(next(stream).text), state]
        print(json.dumps(list(map(read, sys.argv[1:]))))
    """
    return json.loads(output_of(start_python(code, *sources)))


def test_files_index_pages_and_globs_read_as_a_local_copy_does(folder, site):
    assert what_is_read(site.url) == what_is_read(folder)
    assert texts(f"{site.url}/a%20b.csv") == texts(folder / "a b.csv")
    assert len(site.downloads) == 3
    write(folder / "a b.csv", clips(30, 1))
    assert texts(f"{site.url}/a b.csv") == captions(clips(30, 1))


def test_a_partition_below_a_remote_folder_is_a_column(site):
    assert json.loads(command("inspect", f"{site.url}/a", "--json").out)["schema"]["lang"] == "text"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_outlives_a_503_and_a_dropped_connection(folder, ranges):
    content = (folder / "a b.csv").read_bytes()
    with Server(website(folder, ranges)) as site:
        site.faults += ["drop", 503, 503]
        with pytest.raises(FileError, match="503"):
            fetch(f"{site.url}/a b.csv")
        assert fetch(f"{site.url}/a b.csv").read_bytes() == content
    assert site.downloads[-1][1] == f"bytes={len(content) // 2}-"


def test_a_file_without_a_version_is_downloaded_at_every_start(folder):
    with Server(website(folder, versions=False)) as site:
        url = f"{site.url}/a b.csv"
        first = fetch(url)
        stamp, content = first.stat(), first.read_bytes()
        assert fetch(url).stat().st_ctime_ns == stamp.st_ctime_ns
        save(folder / "a b.csv", content.replace(b"clip", b"clap"))
        assert texts(url)[0] == "clap 0"
    assert first.read_bytes() == content


def test_prepared_shards_without_versions_follow_their_manifest(tmp_path):
    with Server(website(tmp_path, versions=False)) as site:
        for start in (1, 2):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            command("prepare", write(tmp_path / "a.csv", clips(4, start)), "-o", tmp_path / "out")
            for _ in range(2):
                assert sorted(texts(f"{site.url}/out")) == captions(clips(4, start))
    assert len(site.downloads) == 2


def test_a_web_page_is_not_taken_for_the_file():
    page = (200, {"Content-Type": "text/html"}, b"<p>Sign in</p>")
    with Server(lambda request: page) as site, pytest.raises(FileError, match="sends a web page"):
        texts(f"{site.url}/prompts.txt")


@pytest.mark.parametrize(
    ("choice", "signature"),
    [
        ("id", "X-Amz-Signature"),
        ("author", "Authorization"),
        ("design", "q-sign-time"),
        ("tokenizer", "access_token"),
        ("set", "se"),
        ("x-id", "x-oss-date"),
    ],
)
def test_a_query_chooses_the_file_but_its_signature_does_not(choice, signature):
    def answer(request):
        return 200, {"ETag": "same"}, f"caption\n{request.path.partition('=')[2][0]}".encode()

    with Server(answer) as site:
        urls = [f"{site.url}/a.csv?{choice}={n}&{signature}={key}" for key in "xy" for n in "12"]
        assert [texts(url) for url in urls] == [["1"], ["2"], ["1"], ["2"]]
    assert len(site.downloads) == 2


def test_credentials_reach_the_server_and_nothing_else(tmp_path, folder, cache, caplog):
    login, query = "me:s3cret", "Signature=s3cret%2F,s3cret"

    def answer(request):
        is_known = (
            request.headers["Authorization"] == f"Basic {base64.b64encode(login.encode()).decode()}"
        )
        is_signed = request.path.endswith(f"?{query}") and request.command == "GET"
        is_allowed = is_known and is_signed and "denied" not in request.path
        return website(folder)(request) if is_allowed else (403, {}, b"")

    caplog.set_level(logging.DEBUG)
    save(folder / "broken.jsonl", "{")
    with Server(answer) as site:
        url = site.url.replace("//", f"//{login}@") + "/{}?" + query
        stream = in_order(url.format("c.csv.gz"))
        seen = [stream.locate(0), str(stream.state_dict()), str(pickle.dumps(stream))]
        for source, options, cause in [
            (url.format("absent.csv"), {}, "no such file"),
            (url.format("denied.csv"), {}, "403"),
            (url.format("broken.jsonl"), {}, "line 1"),
            (url.format("c.csv.gz"), {"filter": "id < 0"}, "has no rows"),
            ({url.format("c.csv.gz"): -1}, {}, "weight"),
            (url.format("c.csv.gz").replace("me:", "me:a/"), {}, "percent-encoded"),
        ]:
            with pytest.raises((ValueError, OSError), match=cause) as raised:
                texts(source, **options)
            seen += [*traceback.format_exception(raised.value), str(raised.value.path)]
        outcome = command("prepare", url.format("c.csv.gz"), "-o", tmp_path / "shards")
    seen += [outcome.out, outcome.err, (tmp_path / "shards/_manifest.json").read_text()]
    seen += [caplog.text, *map(str, cache.rglob("*"))]
    assert "c.csv.gz" in caplog.text
    assert "s3cret" not in "".join(seen)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("at 'https://token@host/a?x=1' and", "at 'https://host/a' and"),
        ("https://me:p@ss@host:80/a@b", "https://host:80/a@b"),
        ("https:/me:pass@host/a?sig=1", "https:/host/a"),
        ("s3://key:se/cret@bucket/a?.csv", "s3://bucket/a?.csv"),
        ("hf://datasets/org/clips@v1/a.csv", None),
        ("http://[::1]:80/a@b", None),
        ("data/me:you@home/a?.csv", None),
        ("http://h/my file.csv?sig=SECRET", "http://h/my file.csv"),
        ("['http://h/a?n=it's a&sig=SECRET', 'b']", "['http://h/a', 'b']"),
        ("http://h/a is absent. Did you mean b? Or c=d?", None),
    ],
)
def test_redact(given, shown):
    assert redact(given) == (shown or given)


def test_tar_shards_are_mirrored_for_any_manifest_that_leads_to_them(tmp_path):
    root = FIXTURES.parent / "codebook-tts"

    def read(manifest, root=None):
        stream = CodeStream(manifest, root=root, batch_size=99, cache_dir=tmp_path / "a cache")
        batch = next(stream)
        return batch.ids, batch.labels, batch.codes(0).tolist(), stream.state_dict()

    local = root / "data/data.lst"
    with Server(website(root)) as site:
        urls = save(tmp_path / "urls.lst", local.read_text().replace("data/", f"{site.url}/data/"))
        remote = f"{site.url}/data/data.lst"
        assert read(remote, site.url) == read(local, site.url) == read(urls) == read(local, root)
        with pytest.raises(DataError, match=f"sought at {site.url}/data/data/audios/shard"):
            read(remote)


def test_https_checks_the_certificate(tmp_path, folder, monkeypatch):
    from werkzeug.serving import make_ssl_devcert

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("no_proxy", "localhost")
    with Server(website(folder), tls) as site:
        url = site.url.replace("127.0.0.1", "localhost")
        with pytest.raises(FileError, match="CERTIFICATE_VERIFY_FAILED"):
            texts(url)
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert what_a_new_process_reads(url) == what_is_read(folder, [""])


def use_hub(server, monkeypatch, home):
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(home))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def test_the_hub_is_read_at_one_commit(tmp_path, folder, monkeypatch):
    newer = write(tmp_path / "newer/a b.csv", clips(30, 1)).parent
    commits = {"a" * 40: folder}
    with Server(hub(commits)) as server:
        use_hub(server, monkeypatch, tmp_path / "home")
        server.faults += [lambda: commits.update({"b" * 40: newer}), 503, "drop"]
        root = "hf://datasets/org/clips"
        pinned = [f"{root}@{'a' * 40}{end}" for end in PATTERNS]
        absent = [f"{root}/absent.csv", f"{root}/no/a.csv", "hf://datasets/org/absent/a.csv"]
        found = what_a_new_process_reads(root, root, *pinned, *absent)
    branch = [*what_is_read(folder, [""]), *what_is_read(newer, [""])]
    assert found == [*branch, *what_is_read(folder), *absent]


HUB_JOB = """
    import sys, time, tokenstream
    time.sleep = lambda seconds: None
    with tokenstream.pinned_versions():
        for _ in range(3):
            try:
                print(tokenstream.Stream(sys.argv[1], batch_size=1).num_rows)
            except tokenstream.FileError as error:
                print(error)
"""


def test_the_hub_is_asked_once_despite_refusals_and_sends_each_byte_once(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    path = save(tmp_path / "data/a.csv", "caption\n" + f"{'x' * 2**16}\n" * 400)
    usual, refusals = hub({"a" * 40: path.parent}), {"revision": [429, 503], "tree": [503, 429]}

    def answer(request):
        waiting = refusals.get(request.path.split("/")[5])
        return (waiting.pop(), {}, b"") if waiting else usual(request)

    with Server(answer) as server:
        use_hub(server, monkeypatch, tmp_path / "home")
        assert output_of(start_python(HUB_JOB, "hf://datasets/org/clips/*.csv")) == "400\n" * 3
    verbs = [re.search("revision|tree|resolve", path)[0] for path in server.requests]
    assert verbs == ["revision"] * 3 + ["tree"] * 3 + ["resolve"] * 2
    assert server.sent == path.stat().st_size


def test_a_download_that_differs_from_the_hubs_checksum_is_not_kept(tmp_path, monkeypatch):
    usual, damage = hub({"a" * 40: write(tmp_path / "data/a.parquet", clips(9)).parent}), [True]

    def answer(request):
        status, headers, body = usual(request)
        is_damaged = "/resolve/" in request.path and damage and damage.pop()
        return status, headers, body[::-1] if is_damaged else body

    with Server(answer) as server:
        use_hub(server, monkeypatch, tmp_path / "home")
        first, *later = output_of(start_python(HUB_JOB, "hf://datasets/org/clips")).splitlines()
    assert first.endswith("a.parquet: the download does not match the store's checksum")
    assert later == ["9", "9"]


def test_google_storage(folder, monkeypatch):
    with Server(google_storage(folder)) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        # Its search for credentials, its telemetry and its gRPC client would each look elsewhere.
        monkeypatch.setenv("GCE_METADATA_HOST", server.url.removeprefix("http://"))
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
        monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        urls = [f"gs://clips{end}" for end in [*PATTERNS, "/absent.csv"]]
        assert what_a_new_process_reads(*urls) == [*what_is_read(folder), urls[-1]]
    assert server.sent == sum(path.stat().st_size for path in folder.rglob("*.[cp]*"))


def test_importing_tokenstream_loads_no_driver():
    code = "import sys, tokenstream.cli; print(*sys.modules)"
    loaded = set(output_of(start_python(code)).split())
    assert not loaded & {"fsspec", "aiohttp", "huggingface_hub", "filelock"}
