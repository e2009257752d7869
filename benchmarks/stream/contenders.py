"""The work that is timed. Each function sets up, and returns a job that gives its row count."""

import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, TypeAlias

import polars as pl

import tokenstream
from tokenstream import cli

Job: TypeAlias = Callable[[], int]
# A file, a folder, or a mixture of equal sources.
Source: TypeAlias = Path | dict[Path, int]

BATCH = 256
LENGTH = 320
PACKED_LENGTH = 2048
# Of tokens, which Zephon takes too long to give for a whole epoch.
ZEPHON_BATCHES = 80
END, PAD = "<|endoftext|>", 50256


def _table(source: Path) -> pl.LazyFrame:
    suffix = (next(source.iterdir()) if source.is_dir() else source).suffix
    scans: dict[str, Any] = {".parquet": pl.scan_parquet, ".jsonl": pl.scan_ndjson}
    table: pl.LazyFrame = scans.get(suffix, pl.scan_csv)(source)
    return table


def _scan(source: Source, filter: str = "true") -> pl.Series:
    tables = map(_table, source if isinstance(source, dict) else [source])
    captions = [table.filter(pl.sql_expr(filter)).select("caption") for table in tables]
    return pl.concat(captions).collect().to_series()


def _shuffled_slices(source: Source, batch_size: int = BATCH, **options: str) -> list[pl.Series]:
    captions = _scan(source, **options).shuffle(seed=0)
    return [captions.slice(start, batch_size) for start in range(0, len(captions), batch_size)]


def our_text(
    source: Source, strings: bool = True, batches: int | None = None, **options: Any
) -> Job:
    options = {"batch_size": BATCH} | options
    tokenstream.Stream(source, **options)

    def job() -> int:
        stream = islice(tokenstream.Stream(source, **options), batches)
        return sum(len(list(batch.text) if strings else batch.text) for batch in stream)

    return job


def polars_text(source: Source, strings: bool = True, **options: Any) -> Job:
    return lambda: sum(
        len(part.to_list() if strings else part) for part in _shuffled_slices(source, **options)
    )


def datasets_text(source: Path, rows: int = 100_000) -> Job:
    import datasets

    def job() -> int:
        stream = datasets.load_dataset("csv", data_files=str(source), streaming=True)["train"]
        stream = stream.select_columns("caption").shuffle(seed=0, buffer_size=50_000)
        return sum(len(batch["caption"]) for batch in stream.take(rows).iter(BATCH))

    return job


def _padded(tokenizer: Path) -> dict[str, Any]:
    return {"tokenizer": tokenizer, "max_length": LENGTH, "pad_id": PAD}


def our_tokens(source: Path, tokenizer: Path, **options: Any) -> Job:
    options |= _padded(tokenizer)
    return our_text(source, strings=False, **options)


def _of_transformers(tokenizer: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=str(tokenizer), eos_token=END, pad_token=END)


def zephon_batches(folder: Path, tokenizer: Path | None = None) -> Job:
    """Shuffled within each file, which is less than the stream does."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    loaded = tokenizer and _of_transformers(tokenizer)
    options = {"max_length": LENGTH, "padding": "max_length", "truncation": True}

    def job() -> int:
        data = [Dataset.from_path("clips", str(folder))]
        pipeline = Pipeline(StaticMixtureWorkSource(data, {"clips": 1}, shuffle_within_shard=True))
        pipeline = pipeline.fetch(max_batch=4096)  # Its default of 64 is 12 times slower here.
        if loaded:
            pipeline = pipeline.tokenize(loaded, field="caption", special_tokens="none", **options)
        return sum(map(len, islice(pipeline.batch(BATCH), ZEPHON_BATCHES if loaded else None)))

    return job


def our_packing(source: Path, tokenizer: Path) -> Job:
    """Counts documents, as does the next."""
    options = {"tokenizer": tokenizer, "max_length": PACKED_LENGTH, "pack": True, "batch_size": 8}
    tokenstream.Stream(source, **options)
    return lambda: sum(len(batch.row_ids) for batch in tokenstream.Stream(source, **options))


def trl_packing(source: Path, tokenizer: Path) -> Job:
    import datasets
    from trl import pack_dataset

    loaded = _of_transformers(tokenizer)

    def encode(texts: list[str]) -> dict[str, Any]:
        return {"input_ids": loaded([text + END for text in texts])["input_ids"]}

    def job() -> int:
        with tempfile.TemporaryDirectory() as cache:
            rows = datasets.Dataset.from_parquet(str(source), columns=["caption"], cache_dir=cache)
            rows = rows.shuffle(seed=0).map(
                encode, batched=True, input_columns="caption", remove_columns="caption"
            )
            packed = pack_dataset(rows, PACKED_LENGTH, "bfd_split").with_format("arrow")
            return sum(len(b["seq_lengths"].combine_chunks().flatten()) for b in packed.iter(8))

    return job


def our_tokens_with_pauses(source: list[Path], tokenizer: Path) -> Job:
    """Lets the prefetch queue fill now and then, as any training step does."""

    def job() -> int:
        options = _padded(tokenizer)
        rows = 0
        for step, batch in enumerate(tokenstream.Stream(source, batch_size=BATCH, **options)):
            rows += len(batch)
            if step % 1000 == 0:
                time.sleep(0.2)
        return rows

    return job


def our_data_loader(source: Path, tokenizer: Path) -> Job:
    from torch.utils.data import DataLoader

    options = _padded(tokenizer)
    stream = tokenstream.Stream(source, batch_size=BATCH, **options)
    loader = DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=True)

    def job() -> int:
        stream.set_epoch(next(epochs))
        return sum(map(len, loader))

    epochs = count()
    return job


def _command(*arguments: object) -> str:
    sys.argv = ["tokenstream", *map(str, arguments)]
    with suppress(SystemExit), redirect_stdout(io.StringIO()) as printed:
        cli.main()
    return printed.getvalue()


def our_shards(*arguments: Path | str) -> Job:
    def job() -> int:
        with tempfile.TemporaryDirectory(dir=Path(arguments[0]).parent) as output:
            _command("prepare", *arguments, "-o", output)
            return pl.scan_parquet(f"{output}/*.parquet").select(pl.len()).collect().item()

    return job


def our_prepare(source: list[Path], tokenizer: Path) -> Job:
    # The files are copies of one, so de-duplicating would leave nothing more to shuffle.
    return our_shards(*source, "--no-dedup", "--tokenizer", tokenizer)


def polars_shards(source: Path) -> Job:
    def job() -> int:
        rows = _table(source).unique().collect().sample(fraction=1, shuffle=True, seed=0)
        with tempfile.TemporaryDirectory(dir=source.parent) as output:
            rows.write_parquet(f"{output}/0.parquet")
        return len(rows)

    return job


def our_report(source: Path) -> Job:
    return lambda: json.loads(_command("inspect", source, "--json"))["rows"]


def polars_report(source: Path) -> Job:
    def job() -> int:
        rows = _table(source).collect()
        rows["caption"].n_unique()
        rows.select(pl.col("caption").str.len_chars(), pl.selectors.numeric()).describe()
        return len(rows)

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
        options = _padded(tokenizer)
        batch = next(tokenstream.Stream(source, batch_size=5000, **options))
        assert (batch.input_ids == _gigatoken(tokenizer)(pl.Series(list(batch.text)))).all()
        return len(batch)

    return job


def our_index(source: Path) -> Job:
    scratch = tempfile.TemporaryDirectory(dir=source.parent)  # Removed with the job, untimed.

    def job() -> int:
        cache = tempfile.mkdtemp(dir=scratch.name)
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
