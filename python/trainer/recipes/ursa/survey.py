"""Checking the small columns of every row before training. Codes are checked as they are read."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

import tokenstream
from trainer.config.settings import LoaderSettings
from trainer.data.memo import scanned
from trainer.data.rows import blaming
from trainer.data.streams import open_stream
from trainer.errors import UserError
from trainer.models.ursa.config import Grid
from trainer.models.ursa.grids import grid_of

_ROWS_A_SWEEP = 4096


@dataclasses.dataclass(frozen=True)
class Grids:
    """The shapes in a table of codes."""

    #: How many rows have each.
    rows: dict[Grid, int]
    #: The place of a row that has the second shape, if there is one.
    first_other: str | None

    @property
    def largest(self) -> Grid:
        return max(self.rows, key=math.prod)

    @property
    def typical(self) -> Grid:
        """The commonest shape of a video, or of a picture if there is no video."""
        return max(self.rows, key=lambda grid: (grid[0] > 1, self.rows[grid], grid))

    def check_batches(self, size: int) -> None:
        if size > 1 and self.first_other:
            first, other, *_ = map(list, self.rows)
            raise UserError(
                f"{self.first_other}: its shape is {other}, but another row has {first}. "
                "Mixed shapes need batch_size_per_gpu=1."
            )


def survey_grids(source: Any, loader: LoaderSettings) -> Grids:
    def scan(stream: tokenstream.Stream) -> dict[str, Any]:
        rows, first_other = Counter[Grid](), None
        for batch in stream:
            cells = batch.columns["shape"]
            for row, count in _distinct(cells):
                with blaming(stream, batch.row_ids[row]):
                    rows[grid_of(cells[row])] += count
                if len(rows) > 1 and first_other is None:
                    first_other = int(batch.row_ids[row])
        return {"rows": list(rows.items()), "first_other": first_other}

    with _open(source, loader, "shape") as stream:
        found = scanned("grids", stream, loader, scan)
        other = found["first_other"]
        rows = {tuple(grid): count for grid, count in found["rows"]}
        return Grids(rows, None if other is None else stream.locate(other))


def read_motion_score(cell: Any, column: str) -> float | None:
    """Read a number, or its text: one cell of text makes a whole column text. None is a gap."""
    try:
        is_gap = cell is None or (isinstance(cell, str) and not cell.strip())
        score = math.nan if is_gap else float(cell)
    except (TypeError, ValueError):
        score = -1.0
    if score < 0 or math.isinf(score):
        raise ValueError(
            f"`{column}` is {cell!r:.40}, but a motion score is a number of at least 0"
        )
    return None if math.isnan(score) else abs(score)


def check_motion_scores(source: Any, loader: LoaderSettings, column: str) -> None:
    """Name the first row whose cell is no motion score."""

    def scan(stream: tokenstream.Stream) -> None:
        for batch in stream:
            cells = batch.columns[column]
            if cells.dtype.kind in "if":
                suspects = np.flatnonzero((cells < 0) | np.isinf(cells)).tolist()
            else:
                suspects = [row for row, _ in _distinct(cells)]
            for row in suspects:
                with blaming(stream, batch.row_ids[row]):
                    read_motion_score(cells.item(row), column)

    with _open(source, loader, column) as stream:
        scanned("motion scores", stream, loader, scan)


def _open(source: Any, loader: LoaderSettings, column: str) -> tokenstream.Stream:
    files = list(source) if isinstance(source, dict) else source
    return open_stream(files, loader, batch_size=_ROWS_A_SWEEP, columns=[column], shuffle=False)


def _distinct(cells: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the first row of each value, and how many rows have it."""
    values = [cell.tobytes() if isinstance(cell, np.ndarray) else cell for cell in cells.tolist()]
    firsts = dict(zip(reversed(values), reversed(range(len(values))), strict=True))
    return ((firsts[value], count) for value, count in Counter(values).items())
