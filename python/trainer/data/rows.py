"""Read a user's table row by row, and name the row in errors."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenstream
from trainer.data.streams import opening
from trainer.errors import UserError
from trainer.io.locations import folder_of, url_within
from trainer.io.terminal import log


@dataclass(frozen=True)
class Row:
    number: int
    text: str
    cells: dict[str, Any]
    # Returns the row's file and line. It is lazy, since finding a line takes a scan.
    place: Callable[[], str]
    folder: str | Path

    def file(self, columns: Sequence[str], kind: str) -> Path:
        """Find the file that the first non-empty of `columns` names, or raise a ValueError."""
        name = next((str(self.cells[key]).strip() for key in columns if self.cells[key]), None)
        if not name:
            raise ValueError(f"no {kind} under any of the columns {', '.join(columns)}")
        portable = name.replace("\\", "/")  # The table may have been written on Windows.
        if url := url_within(self.folder, portable):
            try:
                return tokenstream.fetch(url)
            except FileNotFoundError:
                raise ValueError(f"there is no {kind} {tokenstream.redact(url)}") from None
        # Unlike Path's, these two never raise.
        portable = os.path.expanduser(portable)  # noqa: PTH111
        for path in (Path(self.folder, name), Path(self.folder, portable), Path(portable)):
            if os.path.isfile(path):  # noqa: PTH113
                return path
        raise ValueError(f"there is no {kind} {Path(self.folder, name)}")


def read_table(
    table: str | Path, text_column: str, columns: Sequence[str], encoding: str | None
) -> Iterator[Row]:
    """Yield the rows of one file, in order. A column that the file lacks is None."""
    if Path(table).is_dir():
        raise UserError(f"{table} is a folder; name the CSV or JSON Lines file in it.")
    with opening(table) as progress:
        stream = tokenstream.Stream(
            table,
            batch_size=256,
            column=text_column,
            objects=columns,
            shuffle=False,
            world_size=1,
            encoding=encoding,
            progress=progress,
        )
    if empty := stream.skipped["empty"]:
        shown = tokenstream.redact(str(table))
        log.warning(f"{shown}: rows without a {text_column} are left out, {empty:,} in all.")
    folder = folder_of(table)
    for batch in stream:
        for number, text, cells in zip(
            batch.row_ids.tolist(), batch.text, rows_of(batch), strict=True
        ):
            yield Row(number, text, cells, functools.partial(stream.locate, number), folder)


def rows_of(batch: tokenstream.Batch) -> list[dict[str, Any]]:
    columns = batch.columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@contextmanager
def blaming_place(place: Callable[[], str]) -> Iterator[None]:
    """Turn a ValueError into a UserError that names the row."""
    try:
        yield
    except ValueError as error:
        raise UserError(f"{place()}: {error}.") from None


def blaming(stream: tokenstream.Stream, row_id: int) -> AbstractContextManager[None]:
    return blaming_place(lambda: stream.locate(int(row_id)))
