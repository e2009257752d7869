"""`tokenstream cat`, `index`, `inspect` and `verify`, and how the command behaves in a shell."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from tokenstream import Error

from .support import (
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


def test_cat_prints_one_json_value_a_line_in_source_order(tmp_path):
    texts = ["null", 'two\n"lines"', "猫\u2028\x85", "[bold]007[/bold]", "\x1b[2J"]
    path = write(tmp_path / "a.csv", [{"n": n, "Text": text} for n, text in enumerate(texts)])

    def cat(*options):
        lines = command("cat", path, "--column", "text", *options).out.splitlines()
        return [json.loads(line) for line in lines]

    assert cat() == texts
    assert cat("--filter", "n > 0", "--limit", "2") == texts[1:3]
    assert cat("--filter", "n > 9") == []
    ids = write(tmp_path / "b.parquet", [{"ids": [0, 1]}, {"ids": [2]}])
    assert command("cat", ids, "--column", "ids").out == "[0, 1]\n[2]\n"


def test_index_builds_what_a_stream_needs(tmp_path, cache):
    outcome = command("index", write(tmp_path / "a.csv", clips(20)), "--filter", "id >= 5")
    assert "15 rows in 1 file (left out: 5 filtered)" in outcome.out
    assert len(list(cache.rglob("*.index"))) == 2


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "parquet"])
def test_inspect_counts_what_was_written(tmp_path, suffix):
    lengths = [1 + n % 20 for n in range(100)]
    rows = [{"caption": " ".join(["clip"] * size), "score": size / 4} for size in lengths]
    path = write(tmp_path / f"a.{suffix}", [*rows, *[{"caption": "", "score": 99.0}] * 3])
    options = ["--tokenizer", word_tokenizer(tmp_path / "t.json"), "--max-length", "15"]

    found = json.loads(command("inspect", path, *options, "--json").out)
    assert found["schema"] == {"caption": "text", "score": "float"}
    assert [found[key] for key in ("rows", "kept", "empty", "duplicates")] == [103, 100, 3, 80]
    scores = [found["quantiles"]["score"][key] for key in ("min", "p25", "p50", "max")]
    assert scores == pytest.approx(np.percentile(lengths, [0, 25, 50, 100]) / 4)
    assert found["lengths"]["truncated_share"] == 0.25
    bins = found["lengths"]["histogram"]
    assert sum(part["rows"] for part in bins) == 100
    for part in bins:
        assert part["rows"] == sum(part["from"] <= size <= part["to"] for size in lengths)

    shown = command("inspect", path, *options).out
    for fact in ("100 rows", "3 empty", "80 duplicates", "25.0% of rows are truncated at 15"):
        assert fact in shown


def test_inspect_says_when_it_samples_and_copes_with_odd_sources(tmp_path):
    path = write(tmp_path / "a.csv", [row | {"[/bold]": 1} for row in clips(1000)])
    shown = command("inspect", path, "--sample", "100").out
    assert "random rows" in shown
    assert "[/bold]" in shown
    assert "0 rows" in command("inspect", path, "--filter", "id < 0").out


def test_verify_reads_columns_that_a_stream_would_not(tmp_path):
    path = write(tmp_path / "a.parquet", [{"caption": "cat", "note": "x" * 50}])
    assert command("verify", path).out == "OK: 1 row in 1 file.\n"
    content = bytearray(path.read_bytes())
    at = content.index(b"x\xc2")
    content[at - 20 : at + 4] = b"\xff" * 24
    save(path, bytes(content))
    assert command("cat", path).out == '"cat"\n'
    assert command("verify", path).status == 2


@pytest.mark.parametrize("name", ["cat", "index", "inspect", "verify"])
def test_a_mistake_exits_with_2_and_names_the_commands_own_option(tmp_path, name):
    path = save(tmp_path / "a.txt", b"cat\ncaf\xe9\n")
    outcome = command(name, path)
    assert (outcome.status, outcome.out) == (2, "")
    for part in ("a.txt, line 2", "--encoding", "--skip-bad-rows"):
        assert part in outcome.err
    assert command(name, path, "--encoding", "cp1252").status == 0
    skipping = command(name, path, "--skip-bad-rows")
    assert "1 bad" in skipping.out + skipping.err


def test_an_error_quotes_the_users_own_words_unchanged(tmp_path):
    outcome = command("cat", tmp_path / "cache_dir" / "format=csv" / "a.csv")
    assert f"{tmp_path}/cache_dir/format=csv/a.csv: no such file" in outcome.err


def test_no_command_imports_torch_and_plain_reading_needs_no_polars(tmp_path):
    script = """
        import contextlib, sys
        from tokenstream.cli import main
        source, output = sys.argv[1:]
        def run(*arguments):
            sys.argv[1:] = [*arguments, source]
            try:
                main()
            except SystemExit as end:
                assert end.code == 0
        run("cat"), run("index"), run("verify")
        assert not {"polars", "pyarrow"} & set(sys.modules)
        run("inspect"), run("prepare", "-o", output, "--filter", "id > 1")
        assert not {"torch", "trainer", "fusedloss"} & set(sys.modules)
    """
    output_of(start_python(script, write(tmp_path / "a.csv", clips(5)), tmp_path / "out"))


def test_cat_ends_quietly_when_its_pipe_closes(tmp_path):
    path = save(tmp_path / "a.txt", "a cat\n" * 100_000)
    cat = start_python("from tokenstream.cli import main; main()", "cat", path)
    assert cat.stdout.readline() == '"a cat"\n'
    cat.stdout.close()
    assert (cat.stderr.read(), cat.wait()) == ("", -signal.SIGPIPE)


def test_a_terminal_gets_progress_bars(tmp_path):
    ours, theirs = pty.openpty()
    line = [sys.executable, "-m", "tokenstream", "verify", write(tmp_path / "a.csv", clips(5))]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(line, stdout=subprocess.DEVNULL, stderr=theirs, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert b"Reading" in shown
    assert b"100%" in shown


def test_control_characters_never_reach_the_terminal(tmp_path):
    attack = "\x1b]0;title\x07\x9b2J\x7f\r"
    write(tmp_path / f"data/{attack}.csv", [{"caption": attack, attack: 1}])
    save(tmp_path / f"data/{attack}2.arrow", "")
    broken = save(tmp_path / f"{attack}.jsonl", "{")
    outcomes = [command(name, tmp_path / "data") for name in ("cat", "inspect")]
    assert json.loads(outcomes[0].out) == attack
    for outcome in [*outcomes, command("index", broken)]:
        assert "title" in outcome.err
        assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_escape_reads_sparks_quotes(tmp_path):
    path = save(tmp_path / "a.csv", 'id,caption\n1,"a \\"red\\" kite"\n')
    assert json.loads(command("cat", path, "--escape", "\\").out) == 'a "red" kite'


def test_a_name_cannot_forge_a_line_of_a_message(tmp_path):
    name = "a\x1b[2J\nerror: forged"
    broken = save(tmp_path / f"{name}.jsonl", "{")
    good = write(tmp_path / f"data/{name}.csv", clips(2))
    save(tmp_path / f"data/{name}2.arrow", "")
    with pytest.raises(Error) as raised:
        texts(broken)
    with pytest.warns(UserWarning, match="forged") as warned:
        place = in_order(good.parent).locate(0)
    prepared = command("prepare", good.parent, "-o", tmp_path / name)
    shown = [str(raised.value), str(warned[0].message), place, prepared.out, prepared.err]
    for text in [*shown, command("index", broken).err, command("cache").out]:
        assert r"a\u001b[2J\u000aerror: forged" in text
        assert "\x1b" not in text
        assert "\nerror" not in text


URL = "https://me:s3cret@127.0.0.1:9/a.csv?sig=s3cret\x1b"


@pytest.mark.parametrize(
    "arguments",
    [
        [URL],
        ["cache", URL],
        ["cat", "a.csv", "--limit", URL],
        ["cat", "a.csv", f"--\x1b{URL}"],
        ["cat", "a.csv", "--format", URL],
        ["cat", "a.csv", "--cache-dir", URL],
        ["inspect", "a.csv", "--tokenizer", URL],
        ["prepare", "a.csv", "-o", URL],
        ["prepare", "a.csv", "-o", "out", "--output-format", URL],
    ],
)
def test_a_mistake_never_shows_a_urls_credentials(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(write(tmp_path / "a.csv", clips(1)).parent)
    outcome = command(*arguments)
    assert outcome.status == 2
    assert "s3cret" not in outcome.err
    assert "\x1b" not in outcome.err


def test_no_arguments_give_the_help_in_its_lines():
    outcome = command()
    assert "\n  cache " in outcome.out + outcome.err


def test_advice_names_no_argument_that_only_a_stream_has(tmp_path):
    path = write(tmp_path / "a.parquet", [{"caption": {"a": 1}}])
    with pytest.raises(Error, match="objects="):
        texts(path)
    assert command("cat", path).err.endswith("not text, numbers or integer lists\n")


@pytest.mark.parametrize("name", ["prepare", "inspect", "index", "cat"])
def test_a_full_disk_is_reported_where_it_filled(tmp_path, cache, monkeypatch, name):
    path = write(tmp_path / "a.txt", clips(20_000))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    if name != "index":
        command("index", path)
    code = """
        import resource, sys, tokenstream.cli
        sys.stdout = open(sys.argv.pop(1), "w")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        tokenstream.cli.main()
    """
    options = ["-o", tmp_path / "out", "--no-dedup"] if name == "prepare" else []
    process = start_python(code, tmp_path / "printed", name, path, *options)
    (message,) = process.communicate()[1].splitlines()
    place = {"prepare": tmp_path / "out", "inspect": tmp_path, "index": cache, "cat": "the output"}
    assert (process.returncode, "File too large" in message) == (2, True)
    assert message.startswith("error: cannot write ")
    assert str(place[name]) in message
