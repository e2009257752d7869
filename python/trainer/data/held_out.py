"""Held-out rows, shared among the ranks and scored one at a time."""

from collections.abc import Callable
from typing import TypeVar

import tokenstream
from trainer.compute.world import World

Row = TypeVar("Row")
Score = TypeVar("Score")


class HeldOutRows:
    """`stream` is this rank's: unshuffled and endless, in batches of one row."""

    def __init__(self, stream: tokenstream.Stream, world: World) -> None:
        self._stream, self._world, self._start = stream, world, stream.state_dict()

    def scores(
        self,
        read: Callable[[tokenstream.Stream, tokenstream.Batch], Row],
        score: Callable[[Row, int], Score],
    ) -> list[Score]:
        """Every row's `score(row, position)`, in order, on every rank."""
        stream, world = self._stream, self._world
        stream.load_state_dict(self._start)
        mine = [
            score(world.each(lambda: read(stream, next(stream))), first + world.rank)
            for first in range(0, stream.num_rows, world.size)
        ]
        in_order = [each for turn in zip(*world.gather(mine), strict=True) for each in turn]
        # Past the end, the stream begins again. Those rows only keep the ranks in step.
        return in_order[: stream.num_rows]


def rows_identity(stream: tokenstream.Stream | tokenstream.CodeStream) -> list[object]:
    """Return JSON values that follow a stream's rows and their order, but not the files' names."""
    state = stream.state_dict()
    return [state["settings"], [fingerprints for _, *fingerprints in state["data"]]]


def way_to_evaluate(error: tokenstream.Error) -> str:
    """Return advice for when the data that rows were held out from has changed."""
    advice = "Put the data back, or give other data with evaluation.data=FILE."
    if error.option == "allow_changed_data":
        advice += " If rows were only mended, add experiment.allow_changed_data=true."
    return advice
