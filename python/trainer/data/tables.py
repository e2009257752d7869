"""Users' tables with all their columns, for commands that pass them on."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

import tokenstream
from trainer.data.tokenstream_private import Data, ReadOptions, Request, uniform_tables
from trainer.io.terminal import progress_if_slow


class WholeTable:
    """The rows that a stream over `column` would give, in order, as Arrow tables of one schema."""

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
        """Give a column as text if reading it as numbers would respell a cell, such as 1.10."""
        if self._data.kinds[column] in ("int", "float", "bool"):
            values = (value for table in self for value in table[column].to_pylist())
            pairs = zip(values, self._written(column), strict=True)
            if any(text and text != str(value) for value, text in pairs):
                self._as_written.append(column)

    def find(self, *names: str) -> str | None:
        """The first of these columns that there is, in whichever case."""
        spelling = {column.lower(): column for column in self.columns}
        return next((spelling[name.lower()] for name in names if name.lower() in spelling), None)

    def locate(self, row: int) -> str:
        """The file and line of a row. It takes a scan."""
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
