"""Grids of codes in tables: a `caption`, the flat `codes`, and their `shape`."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

import tokenstream
from trainer.data.rows import blaming
from trainer.models.ursa.config import Grid


def write_grids(path: Path, captions: Sequence[str], grids: Tensor) -> None:
    codes = pa.array(list(grids.flatten(1).int().numpy()))
    shapes = [list(grids.shape[1:])] * len(grids)
    pq.write_table(
        pa.table({"caption": captions, "codes": codes, "shape": shapes}),
        path,
        write_page_checksum=True,
    )


def read_grids(
    stream: tokenstream.Stream,
    batch: tokenstream.Batch,
    rows: slice,
    vocabulary: int,
    column: str = "codes",
) -> Tensor:
    """Return the rows' grids [rows, F, H, W]. A shape of two numbers is an image's."""
    grids: list[np.ndarray] = []
    for row in range(rows.start, rows.stop):
        with blaming(stream, batch.row_ids[row]):
            grid = _grid(
                batch.columns[column][row], batch.columns["shape"][row], vocabulary, column
            )
            if grids and grid.shape != grids[0].shape:
                raise ValueError(
                    f"its shape is {list(grid.shape)}, but another row of the batch has "
                    f"{list(grids[0].shape)}. Mixed shapes need batch_size_per_gpu=1"
                )
        grids.append(grid)
    return torch.from_numpy(np.stack(grids))


def grid_of(shape: np.ndarray) -> Grid:
    """Read a cell of `shape`, or raise a ValueError."""
    if np.ndim(shape) != 1:
        raise ValueError("`shape` must be a list of integers")
    if len(shape) not in (2, 3) or shape.min() < 1:
        raise ValueError(f"`shape` must be [frames, rows, columns], not {shape.tolist()}")
    frames, rows, columns = [1, *shape.tolist()][-3:]
    return frames, rows, columns


def _grid(codes: np.ndarray, shape: np.ndarray, vocabulary: int, column: str) -> np.ndarray:
    if np.ndim(codes) != 1:
        raise ValueError(f"`{column}` and `shape` must be lists of integers")
    grid = grid_of(shape)
    if len(codes) != math.prod(grid):
        raise ValueError(f"{len(codes)} codes do not fill the shape {shape.tolist()}")
    if (outside := codes[(codes < 0) | (codes >= vocabulary)]).size:
        raise ValueError(f"code {outside[0]} is outside the model's 0 to {vocabulary - 1}")
    return codes.reshape(grid)
