"""The kept rows of a source as Arrow tables, for the commands that look at all of them."""

from collections.abc import Iterator, Sequence

import polars as pl
import pyarrow as pa

from tokenstream._data import Data, Progress
from tokenstream._errors import DataError

_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "int_list": pa.list_(pa.int64()),
    "text": pa.string(),
}


def tables(data: Data, columns: Sequence[str], progress: Progress) -> Iterator[pa.Table]:
    """The kept rows in source order. A parquet file's columns have its own types."""
    done = 0
    for batch in data.native.batches(columns):
        done += len(batch)
        if len(batch):
            yield pa.table(batch)
        progress(done, data.kept)


def usual_type(data: Data, column: str) -> pa.DataType | None:
    """A type that holds the column's values from every file, if it is of a kind that we know."""
    if column == data.column and not data.holds_ids:
        return pa.string()
    return _TYPES.get(data.kinds[column])


def cast(values: pa.ChunkedArray, name: str, to: pa.DataType) -> pa.ChunkedArray:
    try:
        return values.cast(to)
    except pa.ArrowException as error:
        raise DataError(f"column {name!r} cannot be read as {to} in every file: {error}") from None


def main_values(data: Data, table: pa.Table) -> pl.Series:
    """The table's texts, or lists of ids."""
    return pl.Series(cast(table[data.column], data.column, usual_type(data, data.column)))
