"""Finds repeated values among more rows than memory holds."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

_PARTITIONS = 64
_RECORD = np.dtype([("high", "u8"), ("low", "u8"), ("row", "i8")])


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
