"""`tokenstream prepare`: writes raw files as a folder of even shards, in bounded memory."""

import base64
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from numpy.typing import NDArray

from tokenstream import _manifest
from tokenstream._cache import locked
from tokenstream._data import Data, Request, Stages, reporting
from tokenstream._errors import FileError, SettingsError, writing
from tokenstream._manifest import IDS_COLUMN, Manifest, Shard, file_sha256
from tokenstream._messages import is_url
from tokenstream._tables import mark_repeats, uniform_tables, whole_rows
from tokenstream._tokenizer import Tokenizer

SHARD_BYTES = 256 << 20
BUCKET_BYTES = 128 << 20
_MAX_BUCKETS = 512
_PIECE_BYTES = 16 << 20

_ROW_GROUP_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that, with the source, decide what the shards hold."""

    format: str
    shards: int | None
    #: The columns to keep beside the main one; `None` keeps all.
    keep: list[str] | None
    deduplicate: bool
    #: The columns that duplicates have in common; `None` means all that are kept.
    deduplicate_by: list[str] | None
    shuffle: bool
    seed: int
    max_length: int | None


def check_output(given: str, request: Request) -> None:
    """Refuse an output that contains its own input, or that a rerun would read as input."""
    if is_url(given):
        raise SettingsError("the output must be a folder on this machine; upload it afterwards")
    output = Path(given).resolve()
    for path in request.files:
        if path.resolve().is_relative_to(output):
            raise SettingsError(f"the output {output} holds the input {path}; choose a new folder")
    for folder in (folder for source in request.sources for folder in source.folders):
        if output.is_relative_to(folder.resolve()):
            raise SettingsError(f"the output is inside the source {folder}; choose one outside")


def prepare(
    data: Data, output: Path, recipe: Recipe, tokenizer: Tokenizer | None, stages: Stages
) -> tuple[Manifest, bool]:
    """Write the shards unless `output` has them. Return the manifest, and whether it is new."""
    data.rows_by_source()
    if tokenizer and data.holds_ids:
        raise SettingsError(f"column {data.column!r} holds ids already; leave out the tokenizer")
    names = data.kinds if recipe.keep is None else _resolved(data, recipe.keep, "--keep")
    columns = list(dict.fromkeys([data.column, *names]))
    if tokenizer and IDS_COLUMN in columns:
        columns.remove(IDS_COLUMN)
    compared = _resolved(data, recipe.deduplicate_by or [], "--dedup-by") or columns
    made_from = {
        **asdict(recipe),
        "deduplicate_by": compared,
        "column": data.column,
        "filter": data.request.filter,
        "source": _fingerprint(data),
        "headers": hashlib.sha256(repr([file.header for file in data.files]).encode()).hexdigest(),
        "tokenizer": tokenizer and tokenizer.fingerprint,
    }
    output = output.resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        if (done := Manifest.find(output)) and done.recipe == made_from:
            done.paths(output)
            return done, False
        raise FileError(
            f"{output} exists and was not made from these settings; choose a new folder"
        )

    with (
        writing(output, "make room there, or choose another --output"),
        _atomic_folder(output) as draft,
    ):
        scratch = draft / "scratch"
        scratch.mkdir()
        rows = uniform_tables(data, columns, stages)
        dropped = {**data.skipped, "duplicates": 0}
        if recipe.deduplicate:
            chunks = uniform_tables(data, compared, lambda _: stages("Finding duplicates"))
            repeats = mark_repeats(map(whole_rows, chunks), scratch)
            rows, dropped["duplicates"] = _without(rows, repeats), int(repeats.sum())
        total = data.kept - dropped["duplicates"]
        size = _estimate_bytes(data) * total // data.kept
        if recipe.shuffle:
            rows = _shuffled(rows, size, np.random.default_rng(recipe.seed), scratch / "bucket")
        if tokenizer:
            rows = (_tokenised(table, data.column, tokenizer, recipe.max_length) for table in rows)
        count = min(total, recipe.shards or size // SHARD_BYTES + 1)
        rows = reporting(rows, total, stages("Writing"))
        shards = write_shards(rows, total, count, recipe.format, draft)
        shutil.rmtree(scratch)

        about_ids = None
        if tokenizer:
            name = "/".join(Path(tokenizer.name).parts[-2:])
            about_ids = {
                "name": name,
                "fingerprint": tokenizer.fingerprint,
                "max_length": recipe.max_length,
            }
        manifest = Manifest(data.column, shards, about_ids, made_from, dropped)
        with (draft / _manifest.NAME).open("w", encoding="utf-8") as file:
            file.write(manifest.to_json())
            file.flush()
            os.fsync(file.fileno())
    return manifest, True


def _resolved(data: Data, names: list[str], option: str) -> list[str]:
    """Return the columns that an option names, as the files spell them."""
    try:
        return list(dict.fromkeys(map(data.native.resolve, names)))
    except SettingsError as error:
        hint = f"; give each column a {option} of its own" if "," in "".join(names) else ""
        raise SettingsError(f"{error}{hint}") from None


def _fingerprint(data: Data) -> str:
    """Hash every column of the kept rows, which a parquet file's own fingerprint does not."""
    marks = [
        (file.fingerprint, file_sha256(file.path) if file.is_parquet else None)
        for file in data.files
    ]
    partitions = repr(data.partitions) if data.partitions["names"] else ""
    return hashlib.sha256(f"{marks!r}{partitions}".encode()).hexdigest()


@contextmanager
def _atomic_folder(output: Path) -> Iterator[Path]:
    """Yield an empty temporary folder, and rename it to `output` if the block succeeds."""
    draft = output.with_name(f".{output.name}.draft")
    draft.mkdir(parents=True, exist_ok=True)
    lock = draft / ".lock"
    with locked(lock, wait=False) as is_ours:
        if not is_ours:
            raise FileError(f"another process is preparing {output}")
        shards = draft / "shards"
        try:
            shutil.rmtree(shards, ignore_errors=True)
            shards.mkdir()
            yield shards
            shards.rename(output)
        finally:
            shutil.rmtree(shards, ignore_errors=True)
            lock.unlink(missing_ok=True)
    with suppress(OSError):
        draft.rmdir()


def _estimate_bytes(data: Data) -> int:
    """Estimate the kept rows' size. A parquet index measures only the main column."""
    return sum(
        max(file.kept_bytes, file.path.stat().st_size * file.kept // max(1, file.rows))
        for file in data.files
    )


def _without(rows: Iterable[pa.Table], unwanted: NDArray[np.bool_]) -> Iterator[pa.Table]:
    for table in rows:
        here, unwanted = unwanted[: len(table)], unwanted[len(table) :]
        yield table.filter(~here)


def _shuffled(
    rows: Iterable[pa.Table], size: int, random: np.random.Generator, stem: Path
) -> Iterator[pa.Table]:
    """Permute the rows uniformly: deal them at random into files, then shuffle each in memory."""
    count = min(size // BUCKET_BYTES + 1, _MAX_BUCKETS)
    paths = [stem.with_name(f"{stem.name}-{number}") for number in range(count)]
    for path, length in zip(paths, _deal(rows, paths, random), strict=True):
        # `size` is a guess, and far too low for parquet columns that compress well.
        held = path.stat().st_size
        if held > 2 * BUCKET_BYTES and length > 1:
            yield from _shuffled(_drain(path), held, random, path)
        else:
            yield from _permuted(_drain(path), random)


def _deal(
    rows: Iterable[pa.Table], paths: list[Path], random: np.random.Generator
) -> NDArray[np.intp]:
    """Write each row to a random one of `paths`, and return each file's row count."""
    totals = np.zeros(len(paths), np.intp)
    with ExitStack() as stack:
        writers: list[pa.RecordBatchStreamWriter] = []
        for table in rows:
            for path in paths[len(writers) :]:
                file = stack.enter_context(pa.OSFile(str(path), "wb"))
                writers.append(stack.enter_context(pa.ipc.new_stream(file, table.schema)))
            buckets = (random.random(len(table)) * len(paths)).astype(np.intp)
            dealt = table.take(np.argsort(buckets, kind="stable"))
            sizes = np.bincount(buckets, minlength=len(paths))
            for writer, end, length in zip(writers, sizes.cumsum(), sizes, strict=True):
                if length:
                    writer.write_table(dealt.slice(end - length, length))
            totals += sizes
    return totals


def _drain(path: Path) -> Iterator[pa.Table]:
    """Yield a bucket's rows, then remove its file."""
    with pa.OSFile(str(path)) as file:
        yield from (pa.table(batch) for batch in pa.ipc.open_stream(file))
    path.unlink()


def _permuted(rows: Iterable[pa.Table], random: np.random.Generator) -> Iterator[pa.Table]:
    if parts := list(rows):
        whole = pa.concat_tables(parts).combine_chunks()
        parts.clear()
        pieces = whole.nbytes // _PIECE_BYTES + 1
        yield from map(whole.take, np.array_split(random.permutation(len(whole)), pieces))


def _tokenised(table: pa.Table, column: str, tokenizer: Tokenizer, limit: int | None) -> pa.Table:
    ids, offsets = tokenizer.native.encode(table[column].to_pylist(), limit)
    lists = pa.ListArray.from_arrays(offsets.astype(np.int32), ids.astype(np.int32))
    return table.append_column(IDS_COLUMN, lists)


def write_shards(
    tables: Iterable[pa.Table], rows: int, count: int, format: str, folder: Path
) -> list[Shard]:
    """Write the `rows` rows of `tables` as `count` shards, which differ by one row at most."""
    sizes = [rows // count + (number < rows % count) for number in range(count)]
    digits = max(5, len(str(count)))
    write, suffix = (
        (_write_parquet, "parquet") if format == "parquet" else (_write_jsonl, "jsonl.zst")
    )
    shards = []
    for number, pieces in groupby(_cut(tables, sizes), key=lambda piece: piece[0]):
        path = folder / f"shard-{number:0{digits}}-of-{count:0{digits}}.{suffix}"
        with path.open("wb") as file:
            write((table for _, table in pieces), file)
            file.flush()
            os.fsync(file.fileno())
        shards.append(Shard(path.name, sizes[number], path.stat().st_size, file_sha256(path)))
    return shards


def _cut(tables: Iterable[pa.Table], sizes: list[int]) -> Iterator[tuple[int, pa.Table]]:
    """Yield the rows in pieces that each belong to one shard, with that shard's number."""
    number, filled = 0, 0
    for table in tables:
        while len(table):
            if filled == sizes[number]:
                number, filled = number + 1, 0
            piece = table.slice(0, sizes[number] - filled)
            table, filled = table.slice(len(piece)), filled + len(piece)
            yield number, piece


def _write_parquet(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    table = next(tables)
    with pq.ParquetWriter(
        file, table.schema, compression="zstd", write_page_checksum=True
    ) as writer:
        while table is not None:
            group_rows = max(1, _ROW_GROUP_BYTES * len(table) // max(1, table.nbytes))
            writer.write_table(table, row_group_size=group_rows)
            table = next(tables, None)


def _write_jsonl(tables: Iterator[pa.Table], file: BinaryIO) -> None:
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    with compressor.stream_writer(file, closefd=False) as writer:
        for table in tables:
            for batch in table.to_batches(1024):
                lines = (json.dumps(_plain(row), ensure_ascii=False) for row in batch.to_pylist())
                writer.write("".join(f"{line}\n" for line in lines).encode())


def _plain(value: Any) -> Any:
    """Convert `value` to types that standard JSON can hold."""
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list([int(), *_]):  # Not a tuple, which is a map's key and value.
            return value
        case list() | tuple():
            return [_plain(item) for item in value]
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            return base64.b64encode(value).decode()
        case str() | int() | None:
            return value
        case _:
            return str(value)
