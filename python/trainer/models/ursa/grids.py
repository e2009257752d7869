"""Grids of codes in tables: a `caption`, the flat `codes`, and their `shape`."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor


def write_grids(path: Path, captions: Sequence[str], grids: Tensor) -> None:
    codes = pa.array(list(grids.flatten(1).int().numpy()))
    shapes = [list(grids.shape[1:])] * len(grids)
    pq.write_table(pa.table({"caption": captions, "codes": codes, "shape": shapes}), path)
