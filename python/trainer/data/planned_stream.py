"""A stream of packs or length groups, planned over fixed windows of the global order.

Every rank plans every window, from lengths alone, and loads only its own batches. All therefore
see one sequence of batches whatever their number, and the state is a window and a count.
"""

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import tokenstream
from trainer.compute.world import World
from trainer.data.batching import Batches
from trainer.data.notices import Notices
from trainer.data.prefetch import PrefetchingStream
from trainer.errors import UserError
from trainer.io.terminal import log

VERSION = 1

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Window(Protocol[T_co]):
    """Consecutive samples of the global order, and the batches that they form."""

    @property
    def batches(self) -> Batches: ...

    def load(self, members: Sequence[int]) -> T_co: ...

    def why_dropped(self, sample: int) -> str:
        """Names the sample, and the setting that would keep it."""


@dataclasses.dataclass(frozen=True)
class _Cursor:
    # The source's state before the window.
    source: Mapping[str, Any]
    consumed: int = 0
    # Of the window's batches, to notice settings or labels that now plan it otherwise.
    checksum: int = 0
    dropped_before: int = 0


@dataclasses.dataclass(frozen=True)
class Step(Generic[T]):
    #: This rank's, one for each round of accumulation.
    batches: list[T]
    #: Of all ranks, in all windows planned since the run began.
    dropped_samples: int


class PlannedStream(PrefetchingStream[Step[T]]):
    """`source` never ends, gives every rank the same windows, and is closed with this stream."""

    def __init__(
        self,
        source: tokenstream.CodeStream,
        plan: Callable[[Any], Window[T]],
        world: World,
        rounds: int,
    ) -> None:
        self._source, self._plan, self._world, self._rounds = source, plan, world, rounds
        self._cursor = _Cursor(source.state_dict())
        self._window: Window[T] | None = None
        self._notices = Notices()
        super().__init__(steps_ahead=1)

    def _state(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self._cursor)}

    def _seek(self, state: Mapping[str, Any], allow_changed_data: bool) -> None:
        if state.get("version") != VERSION or "consumed" not in state:
            raise tokenstream.StateError(f"this is not a state of version {VERSION} of packed data")
        cursor = _Cursor(**{name: value for name, value in state.items() if name != "version"})
        self._source.load_state_dict(cursor.source, allow_changed_data=allow_changed_data)
        # The source's own state, which describes the data as it is now.
        self._cursor = dataclasses.replace(cursor, source=self._source.state_dict())
        self._window = None

    def _close(self) -> None:
        self._source.__exit__(None, None, None)

    def _prepare(self) -> Step[T]:
        batches = []
        for slot in range(self._world.size * self._rounds):
            window = self._window_with_batches_left()
            consumed = self._cursor.consumed
            if slot // self._rounds == self._world.rank:
                batches.append(window.load(window.batches.members[consumed]))
            self._cursor = dataclasses.replace(self._cursor, consumed=consumed + 1)
        dropped = self._cursor.dropped_before + len(window.batches.dropped)
        return Step(batches, dropped)

    def _window_with_batches_left(self) -> Window[T]:
        window = self._window or self._plan_next()
        if self._cursor.consumed == len(window.batches.members):
            dropped = self._cursor.dropped_before + len(window.batches.dropped)
            self._cursor = _Cursor(self._source.state_dict(), dropped_before=dropped)
            window = self._plan_next()
        return window

    def _plan_next(self) -> Window[T]:
        self._window = window = self._plan(next(self._source))
        members, dropped = window.batches.members, window.batches.dropped
        if not members:
            raise UserError(
                f"{len(dropped):,} samples in a row are dropped. {window.why_dropped(dropped[0])}"
            )
        if dropped:
            total = len(dropped) + sum(map(len, members))
            self._notices.warn(
                f"{len(dropped):,} of the next {total:,} samples are dropped; dropped_samples in "
                f"the metrics keeps count. {window.why_dropped(dropped[0])}",
                subject="dropped",
            )
        checksum, consumed = zlib.crc32(json.dumps(members).encode()), self._cursor.consumed
        if consumed and checksum != self._cursor.checksum:
            log.warning(
                "The new settings or data form other batches, so the samples of the last "
                f"{consumed:,} batches are used once more."
            )
            consumed = 0
        self._cursor = dataclasses.replace(self._cursor, consumed=consumed, checksum=checksum)
        return window
