"""The work that is timed. Each function sets up, and returns a job that gives its row count."""

import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

import tokenstream
from tokenstream import cli

Job: TypeAlias = Callable[[], int]

BATCH = 256
LENGTH = 320
PAD = 50256


def _scan(source: Path) -> pl.Series:
    scan = pl.scan_parquet if source.suffix == ".parquet" else pl.scan_csv
    return scan(source).select("caption").collect().to_series()


def _shuffled_slices(source: Path, size: int) -> list[pl.Series]:
    captions = _scan(source).shuffle(seed=0)
    return [captions.slice(start, size) for start in range(0, len(captions), size)]


def our_text(source: Path, strings: bool = True, batches: int | None = None, **options: Any) -> Job:
    tokenstream.Stream(source, batch_size=BATCH, **options)

    def job() -> int:
        stream = islice(tokenstream.Stream(source, batch_size=BATCH, **options), batches)
        return sum(len(list(batch.text) if strings else batch.text) for batch in stream)

    return job


def polars_text(source: Path, strings: bool = True) -> Job:
    return lambda: sum(
        len(part.to_list() if strings else part) for part in _shuffled_slices(source, BATCH)
    )


def datasets_text(source: Path, rows: int = 100_000) -> Job:
    import datasets

    def job() -> int:
        stream = datasets.load_dataset("csv", data_files=str(source), streaming=True)["train"]
        stream = stream.select_columns("caption").shuffle(seed=0, buffer_size=50_000)
        return sum(len(batch["caption"]) for batch in stream.take(rows).iter(BATCH))

    return job


def our_tokens(source: Path, tokenizer: Path) -> Job:
    return our_text(source, strings=False, tokenizer=tokenizer, max_length=LENGTH, pad_id=PAD)


def our_tokens_with_pauses(source: list[Path], tokenizer: Path) -> Job:
    """Lets the prefetch queue fill now and then, as any training step does."""

    def job() -> int:
        options = {"tokenizer": tokenizer, "max_length": LENGTH, "pad_id": PAD}
        rows = 0
        for step, batch in enumerate(tokenstream.Stream(source, batch_size=BATCH, **options)):
            rows += len(batch)
            if step % 1000 == 0:
                time.sleep(0.2)
        return rows

    return job


def our_prepare(source: list[Path], tokenizer: Path) -> Job:
    def job() -> int:
        with tempfile.TemporaryDirectory(dir=tokenizer.parent) as output:
            # The files are copies of one, so de-duplicating would leave nothing more to shuffle.
            options = ["-o", output, "--no-dedup", "--tokenizer", tokenizer]
            sys.argv = ["tokenstream", "prepare", *map(str, [*source, *options])]
            with suppress(SystemExit):
                cli.main()
            return pl.scan_parquet(f"{output}/*.parquet").select(pl.len()).collect().item()

    return job


def _gigatoken(tokenizer: Path) -> Callable[[pl.Series], Any]:
    import awkward
    import gigatoken

    loaded = gigatoken.Tokenizer(tokenizer)
    # Unasked, it would use one thread here, taking this process for a pool's worker.
    options = {"max_length": LENGTH, "pad_to_max_length": True, "truncate": True, "parallel": True}

    def encode(texts: pl.Series) -> Any:
        # Through Arrow, no Python strings are made.
        documents = awkward.from_arrow(texts.to_arrow())
        return loaded.encode_batch_padded(documents, PAD, **options)[0]

    encode(pl.Series(["Loads what is loaded lazily."]))
    return encode


def gigatoken_tokens(source: Path, tokenizer: Path, size: int) -> Job:
    encode = _gigatoken(tokenizer)
    return lambda: sum(len(encode(part)) for part in _shuffled_slices(source, size))


def check_same_ids(source: Path, tokenizer: Path) -> Job:
    def job() -> int:
        options = {"tokenizer": tokenizer, "max_length": LENGTH, "pad_id": PAD}
        batch = next(tokenstream.Stream(source, batch_size=5000, **options))
        assert (batch.input_ids == _gigatoken(tokenizer)(pl.Series(list(batch.text)))).all()
        return len(batch)

    return job


def our_index(source: Path) -> Job:
    def job() -> int:
        with tempfile.TemporaryDirectory(dir=source.parent) as cache:
            return tokenstream.Stream(source, batch_size=BATCH, cache_dir=cache).num_rows

    return job


def polars_collect(source: Path) -> Job:
    return lambda: len(_scan(source))


def first_batch(source: list[Path], position: int) -> Job:
    state = {**tokenstream.Stream(source, batch_size=BATCH).state_dict(), "position": position}

    def job() -> int:
        stream = tokenstream.Stream(source, batch_size=BATCH)
        stream.load_state_dict(state)
        return len(list(next(stream).text))

    return job
