"""Held-out data: which rows a run is scored on, and the loop that deals them to the ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

import tokenstream
from trainer.compute.world import World
from trainer.config.settings import HeldOutSettings, LoaderSettings, Settings
from trainer.data.memo import rows_identity
from trainer.data.streams import open_stream
from trainer.errors import UserError

Items = TypeVar("Items", bound=Sequence[Any])
T = TypeVar("T")


def in_rounds(
    items: Items, size: int, world: World, work: Callable[[Items], T]
) -> Iterator[list[T]]:
    """Deal batches of `size` items to the ranks, and yield each round's results on all of them.

    A rank with no batch left repeats the last, since a sharded network needs every rank's weights.
    """
    for start in range(0, len(items), size * world.size):
        firsts = range(start, len(items), size)[: world.size]
        first = firsts[min(world.rank, len(firsts) - 1)]
        yield world.gather(work(cast(Items, items[first : first + size])))[: len(firsts)]


def dealt(items: Items, size: int, world: World, work: Callable[[Items], T]) -> Iterator[T]:
    """Yield the result of each batch of `in_rounds`, in order."""
    return chain.from_iterable(in_rounds(items, size, world, work))


class ScoredRows(NamedTuple):
    """Where the rows that a run is scored on come from."""

    source: Any
    loader: LoaderSettings
    holdout: int = 0

    @classmethod
    def of(cls, evaluation: HeldOutSettings, source: Any, loader: LoaderSettings) -> Self:
        """Choose all of `evaluation.data`, or else the holdout, or else the training rows."""
        if evaluation.data:
            return cls(evaluation.data, replace(loader, filter=None))
        return cls(source, loader, evaluation.holdout)

    def open(self, **options: Any) -> tokenstream.Stream:
        split = {"holdout": self.holdout, "split": "holdout"} if self.holdout else {}
        return open_stream(self.source, self.loader, **split, **options)


class HeldOutRows(Generic[T]):
    """Scored rows in batches of `size`, which `read` takes from this rank's stream."""

    def __init__(
        self,
        rows: ScoredRows,
        size: int,
        world: World,
        read: Callable[[tokenstream.Stream, tokenstream.Batch], T],
        **options: Any,
    ) -> None:
        self._size, self._world, self._read = size, world, read
        # Endless, so that every rank has a full batch in the last round too.
        options |= {"epochs": None, "rank": world.rank, "world_size": world.size}
        self._stream = stream = rows.open(batch_size=size, shuffle=False, **options)
        self._start, self.identity = stream.state_dict(), rows_identity(stream)
        self.count = stream.num_rows
        read(stream, next(stream))  # A missing column should not wait for the first validation.

    @torch.no_grad()
    def scores(self, score: Callable[[T, range], Mapping[str, Tensor]]) -> dict[str, list[Any]]:
        """Return each row's scores, by name. `score` gets a batch and its rows' positions."""
        stream, world, size = self._stream, self._world, self._size
        stream.load_state_dict(self._start)

        def work(places: range) -> dict[str, list[Any]]:
            rows = world.each(lambda: self._read(stream, next(stream)))
            scores = score(rows, range(places.start, places.start + size))
            return {name: values[: len(places)].tolist() for name, values in scores.items()}

        batches = list(dealt(range(self.count), size, world, work))
        return {name: [value for batch in batches for value in batch[name]] for name in batches[0]}


def check_same_holdout(
    state: Mapping[str, Any],
    settings: Settings,
    source: Any,
    loader: LoaderSettings,
    **options: Any,
) -> None:
    """Refuse training data that differs from a saved stream's, and so holds other rows out."""
    options = {"batch_size": 1, "epochs": None, "seed": settings.training.seed} | options
    with open_stream(source, loader, **options) as rows:
        try:
            rows.load_state_dict(state, allow_changed_data=settings.experiment.allow_changed_data)
        except tokenstream.Error as error:
            advice = "Put the data back, or give other data with evaluation.data=FILE."
            if error.option == "allow_changed_data":
                advice += " If rows were only mended, add experiment.allow_changed_data=true."
            raise UserError(
                f"The rows that the run held out cannot be found: {error}\n{advice}"
            ) from None
