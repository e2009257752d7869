"""Reads a source's kept rows as Arrow tables, and finds duplicates among them in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenstream._checks import Progress
from tokenstream._data import Data, Stages, reporting
from tokenstream._errors import DataError

_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "int_list": pa.list_(pa.int64()),
    "text": pa.string(),
}

_PARTITIONS = 64
_RECORD = np.dtype([("high", "u8"), ("low", "u8"), ("row", "i8")])


def tables(data: Data, columns: Sequence[str], progress: Progress) -> Iterator[pa.Table]:
    """Return the kept rows in source order. A parquet file's columns keep their own types."""
    batches = reporting(data.native.batches(columns), data.kept, progress)
    return (pa.table(batch) for batch in batches if len(batch))


def _usual_type(data: Data, column: str) -> pa.DataType | None:
    """Return a type that holds the column's values from every file, or None if unknown."""
    if column == data.column and not data.holds_ids:
        return pa.string()
    return _TYPES.get(data.kinds[column])


def _cast(values: pa.ChunkedArray, name: str, to: pa.DataType) -> pa.ChunkedArray:
    try:
        return values.cast(to)
    except pa.ArrowException as error:
        raise DataError(f"column {name!r} cannot be read as {to} in every file: {error}") from None


def main_values(data: Data, table: pa.Table) -> pl.Series:
    """Return the table's main column: its texts, or lists of ids."""
    return pl.Series(_cast(table[data.column], data.column, _usual_type(data, data.column)))


def uniform_tables(data: Data, columns: list[str], stages: Stages) -> Iterator[pa.Table]:
    """Yield tables of one schema. A parquet column keeps its type if every file agrees on it."""
    schemas = [pq.read_schema(file.path) if file.is_parquet else None for file in data.files]
    types = {}
    for name in columns:
        found = {
            schema and schema.field(name).type
            for schema in schemas
            if not schema or name in schema.names
        } - {pa.null()}
        agreed = next(iter(found)) if len(found) == 1 and name != data.column else None
        types[name] = agreed or _usual_type(data, name) or next(filter(None, found), pa.null())
    for table in tables(data, columns, stages("Reading")):
        yield pa.table({name: _cast(table[name], name, to) for name, to in types.items()})


def whole_rows(table: pa.Table) -> pl.Series:
    """Return each row of a table as one hashable value."""
    schema = pa.schema(_hashable(field) for field in table.schema)
    return pl.DataFrame(table.cast(schema)).to_struct()


def _hashable(field: pa.Field) -> pa.Field:
    """Return the field with a type that polars accepts, and hashes by its values alone."""
    match kind := field.type:
        case pa.DictionaryType():
            return _hashable(field.with_type(kind.value_type))
        case pa.BaseExtensionType():
            return _hashable(field.with_type(kind.storage_type).remove_metadata())
        case pa.Decimal256Type():
            kind = pa.string()
        case pa.TimestampType():
            kind = pa.timestamp(kind.unit)
        case pa.StructType():
            kind = pa.struct(map(_hashable, kind))
        case pa.MapType():
            kind = pa.map_(_hashable(kind.key_field), _hashable(kind.item_field))
        case pa.ListType() | pa.LargeListType() | pa.FixedSizeListType():
            kind = pa.large_list(_hashable(kind.value_field))
    return field.with_type(kind)


def mark_repeats(chunks: Iterable[pl.Series], scratch: Path) -> NDArray[np.bool_]:
    """Return, for each value, whether an earlier one equals it.

    Values are compared by 128 bits of hash. Equal hashes land in the same file under `scratch`,
    so only one of those files need be in memory at a time.
    """
    paths = [scratch / f"hashes-{number}" for number in range(_PARTITIONS)]
    rows = 0
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for values in chunks:
            records = np.empty(len(values), _RECORD)
            records["high"], records["low"] = values.hash(1), values.hash(2)
            records["row"] = np.arange(rows, rows + len(values))
            rows += len(values)
            partitions = records["high"] % _PARTITIONS
            for number, file in enumerate(files):
                file.write(records[partitions == number].tobytes())

    repeats = np.zeros(rows, bool)
    for path in paths:
        found = np.fromfile(path, _RECORD)
        path.unlink()
        # A stable sort leaves the first of equal values first.
        found = found[np.lexsort((found["low"], found["high"]))]
        same = (found["high"][1:] == found["high"][:-1]) & (found["low"][1:] == found["low"][:-1])
        repeats[found["row"][1:][same]] = True
    return repeats
