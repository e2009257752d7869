"""Writes files with other libraries, and reads them through tokenstream."""

import csv
import gzip
import io
import json
import signal
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from tokenizers import Tokenizer, models, pre_tokenizers

from tokenstream import Stream, cli

FIXTURES = Path(__file__).parents[1] / "data" / "stream"
TABLES = ["csv", "tsv", "jsonl", "csv.gz", "tsv.zst", "jsonl.zst", "jsonl.gz", "parquet"]
WORDS = ["<pad>", "<unk>", "clip", *map(str, range(100))]


def clips(count, start=0):
    numbers = range(start, start + count)
    return [{"id": n, "caption": f"clip {n}", "score": n % 10 / 2} for n in numbers]


def captions(rows):
    return [row["caption"] for row in rows]


def write(path, rows):
    """Saves a list of dicts in the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = path.suffixes[0]
    if kind == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=max(7, len(rows) // 9))
        return path
    text = io.StringIO()
    if kind == ".jsonl":
        text.writelines(json.dumps(row) + "\n" for row in rows)
    elif kind == ".txt":
        text.writelines(caption + "\n" for caption in captions(rows))
    else:
        writer = csv.DictWriter(text, list(rows[0]), delimiter="," if kind == ".csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
    compress = {".gz": gzip.compress, ".zst": zstandard.compress}.get(path.suffix, bytes)
    path.write_bytes(compress(text.getvalue().encode()))
    return path


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def word_tokenizer(path, words=WORDS):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path))
    return path


def in_order(source, **options):
    return Stream(source, **{"batch_size": 64, "shuffle": False, **options})


def texts(source, **options):
    return [text for batch in in_order(source, **options) for text in batch.text]


def values(source, name, **options):
    batches = in_order(source, columns=[name], **options)
    return [value for batch in batches for value in batch.columns[name].tolist()]


def row_ids(batches):
    return [row for batch in batches for row in batch.row_ids.tolist()]


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def command(*arguments):
    """Runs the `tokenstream` command in this process."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    argv = ["tokenstream", *map(str, arguments)]
    on_closed_pipe = signal.getsignal(signal.SIGPIPE)
    with patch.object(sys, "argv", argv), redirect_stdout(out), redirect_stderr(err):
        try:
            cli.main()
        except SystemExit as end:
            return Outcome(end.code, out.buffer.getvalue().decode(), err.getvalue())
        finally:
            signal.signal(signal.SIGPIPE, on_closed_pipe)
    raise AssertionError("the command must exit")


def start_python(code, *arguments):
    line = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(line, text=True, **pipes)


def output_of(process, status=0):
    """What the process prints. One that hangs is killed, and fails the test."""
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out
