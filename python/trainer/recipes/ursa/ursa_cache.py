"""Convert the training caches of URSA's own trainer, indexed protobuf records, to parquet."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.tokenstream_private import SOURCES, cache_folder
from trainer.errors import UserError
from trainer.io.files import atomically, change_stamp, read_json, read_text, repr_digest, write_text
from trainer.io.locks import lock_or_create
from trainer.io.terminal import progress_if_slow

_MESSAGES = """
name: "ursa_cache.proto"
message_type {
  name: "Map"
  field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_BYTES }
  field { name: "value" number: 2 type_name: "Value" }
}
message_type {
  name: "Value"
  field { name: "bytes" number: 1 type: TYPE_BYTES }
  field { name: "float" number: 2 type: TYPE_FLOAT }
  field { name: "integer" number: 3 type: TYPE_INT64 }
  field { name: "list" number: 4 type_name: "List" }
}
message_type {
  name: "List"
  field { name: "values" number: 1 label: LABEL_REPEATED type_name: "Value" }
}
"""
_FEATURES = {
    "codes": "BYTES",
    "shape": ["INT64"],
    "caption": "STRING",
    "text": "STRING",
    "flow": "FLOAT32",
}
_SCHEMA = pa.schema(
    {
        "caption": pa.string(),
        "codes": pa.list_(pa.int32()),
        "shape": pa.list_(pa.int64()),
        "text": pa.string(),
        "flow": pa.float32(),
    }
)
_COPY_FORMAT = 1
_ROWS_PER_GROUP = 256
# The source may be private, so its copy is.
_PRIVATE = 0o700


@dataclass(frozen=True)
class _RecordFile:
    index: Path
    has_flow: bool

    @property
    def data(self) -> Path:
        return self.index.with_suffix(".data")

    def rows(self) -> Iterator[dict[str, Any]]:
        from google.protobuf.message import DecodeError

        with self.data.open("rb") as file:
            size = self.data.stat().st_size
            for number, line in enumerate(read_text(self.index).splitlines(), start=1):
                try:
                    offset, length = _place(line, size)
                    file.seek(offset)
                    yield _row(file.read(length), self.has_flow)
                except (DecodeError, ValueError) as error:
                    raise UserError(f"{self.index}, line {number}: {error}.") from None


def with_caches_as_parquet(source: Any, cache_dir: str | None) -> Any:
    """Replace each training cache in a data source, list or mixture with its parquet copy."""
    if isinstance(source, dict):
        return {with_caches_as_parquet(part, cache_dir): weight for part, weight in source.items()}
    if isinstance(source, list):
        return [with_caches_as_parquet(part, cache_dir) for part in source]
    folder = Path(source).expanduser()
    # Path.is_file would raise at a comma list that is too long to be a name.
    if not os.path.isfile(folder / "METADATA"):  # noqa: PTH113
        return source
    try:
        return str(_copy(_record_files(folder.resolve()), cache_folder(cache_dir) / "ursa"))
    except OSError as error:
        raise UserError(f"{folder} cannot be copied into the cache: {error}.") from None


def _record_files(folder: Path) -> list[_RecordFile]:
    path = folder / "METADATA"
    metadata = read_json(path)
    if isinstance(ranks := metadata.get("batch_size"), list):
        parts = [folder / f"{rank:03d}" for rank in range(len(ranks))]
        return [file for part in parts for file in _record_files(part)]
    features = metadata.get("features")
    if metadata.get("version") != 1 or not isinstance(features, dict):
        raise UserError(f"{path} is not that of an URSA training cache of version 1.")
    if "moments" in features:
        raise UserError(f"{folder} holds continuous latents, not codes. Encode its clips anew.")
    for name, kind in _FEATURES.items():
        if features.get(name) != kind and (name in features or name not in ("text", "flow")):
            raise UserError(f"{path}: the feature {name} is {features.get(name)}, not {kind}.")
    indexes = sorted(folder.glob("[!.]*.index"))
    records = sum(len(read_text(index).splitlines()) for index in indexes)
    if records != metadata.get("entries") or not records:
        raise UserError(
            f"{folder}: the .index files list {records:,} records, "
            f"and METADATA says {metadata.get('entries')}. Is the cache whole?"
        )
    return [_RecordFile(index, "flow" in features) for index in indexes]


def _copy(files: list[_RecordFile], copies: Path) -> Path:
    """Convert the files once. Each rank takes the unlocked ones, then waits for the rest."""
    stamps = [(str(path), change_stamp(path)) for file in files for path in (file.index, file.data)]
    key = _COPY_FORMAT, os.getuid(), stamps, [file.has_flow for file in files]
    folder = copies / repr_digest(key)
    folder.mkdir(_PRIVATE, parents=True, exist_ok=True)
    if not (folder / SOURCES).exists():
        with atomically(folder / SOURCES) as mark:
            mark.write_bytes(b"\0".join(os.fsencode(path) for path, _ in stamps))
    with progress_if_slow("copying the training cache") as progress:
        for wait, (number, file) in itertools.product((False, True), enumerate(files)):
            target, seal = folder / f"{number:06d}.parquet", folder / f".{number}.stamp"
            if not _is_sealed(target, seal):
                with ExitStack() as held:
                    is_mine = lock_or_create(folder / f".{number}.lock", held, wait=wait)
                    if is_mine and not _is_sealed(target, seal):
                        _write_parquet(file.rows(), target)
                        write_text(seal, str(change_stamp(target)))
                progress(number, len(files))
    return folder


def _is_sealed(copy: Path, seal: Path) -> bool:
    """Return whether a copy is there, and has not been touched since it was written."""
    try:
        return seal.read_bytes() == str(change_stamp(copy)).encode()
    except FileNotFoundError:
        return False


def _write_parquet(rows: Iterator[dict[str, Any]], path: Path) -> None:
    with atomically(path) as draft, pq.ParquetWriter(draft, _SCHEMA, compression="zstd") as writer:
        while group := list(itertools.islice(rows, _ROWS_PER_GROUP)):
            writer.write_table(pa.Table.from_pylist(group, _SCHEMA))


def _place(line: str, size: int) -> tuple[int, int]:
    numbers = line.split()
    if len(numbers) != 2 or not all(map(str.isdecimal, numbers)):
        raise ValueError("expected an offset and a length")
    offset, length = map(int, numbers)
    if offset + length > size:
        raise ValueError(f"the record ends at byte {offset + length}, but the .data has {size}")
    return offset, length


def _row(record: bytes, has_flow: bool) -> dict[str, Any]:
    """Decode a record. A feature that it lacks is empty or zero, as in protobuf's defaults."""
    types = _message_types()
    stored = {entry.name: entry.value for entry in types["Map"].FromString(record).entries}
    values = {name: stored.get(name.encode(), types["Value"]()) for name in _FEATURES}
    return {
        "caption": values["caption"].bytes.decode(),
        "codes": np.frombuffer(values["codes"].bytes, "<i4"),
        "shape": [side.integer for side in values["shape"].list.values],
        "text": values["text"].bytes.decode(),
        "flow": values["flow"].float if has_flow else None,
    }


@cache
def _message_types() -> dict[str, Any]:
    # Imported late, so that training on parquet runs on a machine without protobuf.
    from google.protobuf import descriptor_pb2, message_factory, text_format

    described = text_format.Parse(_MESSAGES, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([described])
