"""Packs whole documents into rows of one length.

The order of documents is cut into windows, each of which is packed by itself. Every rank packs
every window, and builds only its own rows. So the rows are the same on any number of ranks, and a
position among them is a window's first document and a count.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenstream._batch import Batch, labels_of

# Stored states count rows within a window, so these two cannot change.
_WINDOW_ROWS, _OPEN_ROWS = 256, 64


class Packer:
    """Puts each document in the oldest open row that has room for it, or else in a new row.

    Only the newest `open_rows` are open. One keeps the order of arrival. With more, short
    documents fill the gaps.
    """

    def __init__(self, capacity: int, open_rows: int) -> None:
        self._capacity, self._open_rows = capacity, open_rows
        self._room: list[int] = []

    def place(self, length: int) -> int:
        """Return the number of the row that takes a document of at most `capacity` ids."""
        room = self._room
        for row in range(max(0, len(room) - self._open_rows), len(room)):
            if length <= room[row]:
                room[row] -= length
                return row
        room.append(self._capacity - length)
        return len(room) - 1


class Documents(NamedTuple):
    """Consecutive documents of the order."""

    row_ids: NDArray[np.int64]
    ids: NDArray[np.int64]
    #: Where each one's ids begin, and then where the last one's end.
    offsets: NDArray[np.int64]
    #: The position after them.
    end: int
    epoch: int


@dataclass(slots=True)
class _Row:
    pieces: list[NDArray[np.int64]]
    row_ids: list[int]
    #: The position of its window.
    window: int
    #: Where a stream continues after this row: at a window, past so many of its rows.
    after: tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Packing:
    length: int
    pad_id: int
    schedule: Mapping[str, Any]
    epoch_at: Callable[[int], int]

    def batches(
        self, documents: Iterable[Documents], rows_done: int, skip: int, stride: int
    ) -> Iterator[Batch]:
        """Return this rank's part of every `stride`-th global batch, from number `skip` on."""
        return map(self._batch, islice(self._steps(documents, rows_done), skip, None, stride))

    def _steps(self, documents: Iterable[Documents], rows_done: int) -> Iterator[list[_Row]]:
        size = self.schedule["batch_size"] * self.schedule["world_size"]
        is_finite = self.schedule["epochs"] is not None
        for _, of_one_epoch in groupby(documents, lambda some: is_finite and some.epoch):
            rows, rows_done = islice(self._rows(of_one_epoch), rows_done, None), 0
            while step := list(islice(rows, size)):
                if len(step) == size or not (is_finite and self.schedule["drop_last"]):
                    yield step

    def _rows(self, documents: Iterable[Documents]) -> Iterator[_Row]:
        length, rows, packer = self.length, list[_Row](), Packer(self.length, _OPEN_ROWS)
        for some in documents:
            spans = zip(some.row_ids.tolist(), pairwise(some.offsets.tolist()), strict=True)
            for position, (row_id, (first, end)) in enumerate(spans, some.end - len(some.row_ids)):
                for start in range(first, end, length):
                    piece = some.ids[start : min(start + length, end)]
                    number = packer.place(len(piece))
                    if number == len(rows) >= _WINDOW_ROWS and start == first:
                        yield from _closed(rows, position)
                        rows, packer = [], Packer(length, _OPEN_ROWS)
                        number = packer.place(len(piece))
                    if number == len(rows):
                        window = rows[0].window if rows else position
                        rows.append(_Row([], [], window, after=(window, number + 1)))
                    rows[number].pieces.append(piece)
                    rows[number].row_ids.append(row_id)
        yield from _closed(rows, some.end)

    def _batch(self, step: list[_Row]) -> Batch:
        rank = self.schedule["rank"]
        each, extra = divmod(len(step), self.schedule["world_size"])
        rows = step[rank * each + min(rank, extra) :][: each + (rank < extra)]
        ids, lengths = np.full((len(rows), self.length), self.pad_id), []
        mask = np.zeros_like(ids)
        for number, row in enumerate(rows):
            own = list(map(len, row.pieces))
            filled = sum(own)
            np.concatenate(row.pieces, out=ids[number, :filled])
            mask[number, :filled] = 1
            lengths += [*own, self.length - filled]  # The padding is one more document.
        sizes = np.array(lengths, np.int64)
        positions = np.arange(ids.size).reshape(ids.shape)
        positions -= (sizes.cumsum() - sizes).repeat(sizes).reshape(ids.shape)
        row_ids = np.array([row_id for row in rows for row_id in row.row_ids], np.int64)
        labels, epoch = labels_of(ids, mask & (positions > 0)), self.epoch_at(step[0].window)
        return Batch(row_ids, (), ids, mask, {}, step[-1].after, epoch, labels, positions)


def _closed(window: list[_Row], end: int) -> list[_Row]:
    window[-1].after = end, 0
    return window
