"""Writes a run of tables as evenly sized shards."""

import base64
import json
import math
import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from tokenstream._manifest import Shard, file_sha256

_ROW_GROUP_BYTES = 8 << 20


def write_shards(
    tables: Iterable[pa.Table], rows: int, count: int, format: str, folder: Path
) -> list[Shard]:
    """Splits the `rows` rows of `tables` among `count` shards, which differ by one row at most."""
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
    """The same rows, in pieces that each belong to one shard."""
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
    """`value` in standard JSON's terms."""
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
