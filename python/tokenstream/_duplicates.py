"""Finds repeated values among more rows than memory holds."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

_PARTITIONS = 64
_RECORD = np.dtype([("high", "u8"), ("low", "u8"), ("row", "i8")])


def whole_rows(table: pa.Table) -> pl.Series:
    """A table's rows as one value each."""
    schema = pa.schema(_hashable(field) for field in table.schema)
    return pl.DataFrame(table.cast(schema)).to_struct()


def _hashable(field: pa.Field) -> pa.Field:
    """The field, with a type that polars takes and hashes by its values alone."""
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
    """For each value, whether an earlier one equals it.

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
