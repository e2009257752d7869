"""Read a user's table with all its columns, including published layouts of spans and pairs."""

import ast
import bisect
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import pyarrow as pa

import tokenstream
from trainer.data.rows import blaming_place
from trainer.data.tokenstream_private import Data, ReadOptions, Request, uniform_tables
from trainer.io.terminal import progress_if_slow


class WholeTable:
    """Yields the rows that a stream over `column` would, in order, as Arrow tables."""

    def __init__(self, source: str, column: str, encoding: str | None, filter: str | None) -> None:
        options = ReadOptions(column=column, encoding=encoding)
        request = Request(source, options, filter=filter, cache_dir=None, threads=None)
        with progress_if_slow("indexing") as progress:
            self._data = Data(request, progress)
        self._source = source
        self._options: dict[str, Any] = {"column": column, "encoding": encoding, "filter": filter}
        self.files = request.files
        # As the files spell them.
        self.column, self.columns = self._data.column, list(self._data.kinds)
        self.rows = sum(self._data.rows_by_source())
        self.skipped = self._data.skipped
        self._as_written: list[str] = []

    def __iter__(self) -> Iterator[pa.Table]:
        written = {column: self._written(column) for column in self._as_written}
        for table in uniform_tables(self._data, self.columns, lambda _: lambda done, total: None):
            for column, cells in written.items():
                texts = pa.array(list(itertools.islice(cells, len(table))), pa.string())
                table = table.set_column(self.columns.index(column), column, texts)
            yield table

    def keep_as_written(self, column: str) -> None:
        """Read a column as text if parsing it would respell a cell, such as 1.10."""
        if self._data.kinds[column] in ("int", "float", "bool"):
            values = (value for table in self for value in table[column].to_pylist())
            pairs = zip(values, self._written(column), strict=True)
            if any(text and text != str(value) for value, text in pairs):
                self._as_written.append(column)

    def find(self, *names: str) -> str | None:
        """Return the first of these columns that the table has, ignoring case."""
        spelling = {column.lower(): column for column in self.columns}
        return next((spelling[name.lower()] for name in names if name.lower() in spelling), None)

    def locate(self, row: int) -> str:
        """Return a row's file and line, by scanning the table."""
        with self._stream() as stream:
            ids = itertools.chain.from_iterable(batch.row_ids.tolist() for batch in stream)
            return stream.locate(next(itertools.islice(ids, row, None)))

    def _written(self, column: str) -> Iterator[str | None]:
        with self._stream(objects=[column]) as stream:
            for batch in stream:
                yield from (None if cell is None else str(cell) for cell in batch.columns[column])

    def _stream(self, **options: Any) -> tokenstream.Stream:
        options |= self._options
        return tokenstream.Stream(
            self._source, batch_size=4096, shuffle=False, world_size=1, **options
        )


def lists_spans(cell: object) -> bool:
    return bool(re.match(r"\s*\[\s*\[", str(cell)))


class RowPerSpan:
    """Splits a table like Panda-70M's, whose rows list a video's spans, into one row per span."""

    def __init__(self, table: WholeTable, timestamp: str) -> None:
        self._table, self._timestamp = table, timestamp
        counts = (len(clips) for _, videos in self._split() for clips in videos)
        self._ends = list(itertools.accumulate(counts))
        self.rows = self._ends[-1]

    def __iter__(self) -> Iterator[pa.Table]:
        for schema, videos in self._split():
            yield pa.Table.from_pylist(list(itertools.chain(*videos)), schema)

    def locate(self, row: int) -> str:
        return self._table.locate(bisect.bisect_right(self._ends, row))

    def _split(self) -> Iterator[tuple[pa.Schema, list[list[dict[str, Any]]]]]:
        rows = itertools.count()
        for chunk in self._table:
            videos = []
            for cells in chunk.to_pylist():
                with blaming_place(functools.partial(self._table.locate, next(rows))):
                    videos.append(self._clips(cells))
            timestamp = pa.field(self._timestamp, pa.string())
            yield chunk.schema.set(chunk.column_names.index(self._timestamp), timestamp), videos

    def _clips(self, cells: dict[str, Any]) -> list[dict[str, Any]]:
        cells[self._timestamp] = str(cells[self._timestamp])
        lists = {name: _items(cell) for name, cell in cells.items() if isinstance(cell, str)}
        spans, captions = lists[self._timestamp], lists[self._table.column]
        for name in (self._timestamp, self._table.column):
            if not lists[name]:
                raise ValueError(f"its {name} is {cells[name]!r:.60}, not a list with one per span")
        if len(spans) != len(captions):
            raise ValueError(
                f"it lists {len(spans)} spans and {len(captions)} captions, and needs one for each"
            )
        # Every column that lists one value per span is split.
        split = {name: items for name, items in lists.items() if len(items) == len(spans)}
        return [
            cells | dict(zip(split, clip, strict=True))
            for clip in zip(*split.values(), strict=True)
        ]


def _items(cell: str) -> list[str | None]:
    """Parse a list that Python printed, without running it, and return its items as text."""
    if cell.lstrip().startswith("["):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return [
                None if item in (None, "") else str(item) for item in ast.literal_eval(cell.strip())
            ]
    return []


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairLayout:
    """The columns and labels by which a published table of pairs says which clip is better."""

    # The columns of the two clips: their paths, or else whole pictures.
    sides: tuple[str, ...]
    holds_files: bool
    label: str
    # Maps each label to the sides from winner to loser. A tie has none.
    orders: Mapping[object, tuple[int, ...]]
    # The layout's column that says the opposite of `label`.
    opposite: str | None = None

    def ranked(self, column: str, label: object) -> list[str]:
        """Return the winner's and the loser's column, or nothing for a tie."""
        label = label.strip() if isinstance(label, str) else label
        if type(label) not in (str, float, int) or label not in self.orders:
            raise ValueError(
                f"its {column} is {label!r:.40}, not one of {', '.join(map(repr, self.orders))}. "
                "--filter can leave such rows out"
            )
        return [self.sides[side] for side in self.orders[label]]


_LAYOUTS = (
    # VideoGen-RewardBench
    PairLayout(
        sides=("path_A", "path_B"),
        holds_files=False,
        label="Overall",
        orders={"A": (0, 1), "B": (1, 0), "same": ()},
    ),
    # Pick-a-Pic
    PairLayout(
        sides=("jpg_0", "jpg_1"),
        holds_files=True,
        label="label_0",
        opposite="label_1",
        orders={1: (0, 1), 0: (1, 0), 0.5: ()},
    ),
)
PAIR_COLUMNS = ", or ".join(" and ".join(layout.sides) for layout in _LAYOUTS)


def pair_layout(table: WholeTable) -> PairLayout | None:
    """Return the layout that the table has, if any, with its columns in the table's spelling."""
    for layout in _LAYOUTS:
        sides = tuple(filter(None, map(table.find, layout.sides)))
        if len(sides) == len(layout.sides):
            return dataclasses.replace(layout, sides=sides)
    return None


def checked_score(column: str, cell: object) -> float:
    # One word among a CSV's scores makes them all text.
    with suppress(ValueError):
        if isinstance(cell, int | float | Decimal | str) and math.isfinite(score := float(cell)):
            return score
    raise ValueError(f"its {column} is {cell!r:.40}, not a finite number")
