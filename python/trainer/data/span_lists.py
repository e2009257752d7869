"""Tables like Panda-70M's, in which a row lists the spans of one video and a caption for each."""

import ast
import bisect
import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from trainer.data.rows import blaming_place
from trainer.data.tables import WholeTable


def lists_spans(cell: object) -> bool:
    return bool(re.match(r"\s*\[\s*\[", str(cell)))


class RowPerSpan:
    """The table with one row for each span. Any column that lists one value per span is split."""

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
        split = {name: items for name, items in lists.items() if len(items) == len(spans)}
        return [
            cells | dict(zip(split, clip, strict=True))
            for clip in zip(*split.values(), strict=True)
        ]


def _items(cell: str) -> list[str | None]:
    """Return the items of a list that Python printed, as text. Parsing it runs nothing."""
    if cell.lstrip().startswith("["):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return [
                None if item in (None, "") else str(item) for item in ast.literal_eval(cell.strip())
            ]
    return []
