"""Users' tables with all their columns, for commands that pass them on."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

import tokenstream
from trainer.data.tokenstream_private import Data, ReadOptions, Request, uniform_tables
from trainer.terminal import progress_if_slow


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

    def __iter__(self) -> Iterator[pa.Table]:
        return uniform_tables(self._data, self.columns, lambda _: lambda done, total: None)

    def find(self, *names: str) -> str | None:
        """The first of these columns that there is, in whichever case."""
        spelling = {column.lower(): column for column in self.columns}
        return next((spelling[name.lower()] for name in names if name.lower() in spelling), None)

    def locate(self, row: int) -> str:
        """The file and line of a row. It takes a scan."""
        with tokenstream.Stream(
            self._source, batch_size=4096, shuffle=False, world_size=1, **self._options
        ) as stream:
            ids = itertools.chain.from_iterable(batch.row_ids.tolist() for batch in stream)
            return stream.locate(next(itertools.islice(ids, row, None)))
