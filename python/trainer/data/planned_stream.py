"""Batch samples by length, into packs or length groups, and prepare the steps on a thread.

Every rank plans each window of the global order from lengths alone, and loads only its own batches.
So the batches are the same on any number of ranks, and the state is a window and a count.
"""

import bisect
import json
import zlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import tokenstream
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io.terminal import Notices, log
from trainer.runs import migrations

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
_BUCKETS = 20


class PrefetchingStream(ABC, Generic[T]):
    """Prepares steps ahead on one thread. Its state counts only the steps that were delivered."""

    def __init__(self, steps_ahead: int) -> None:
        self._steps_ahead, self._thread = steps_ahead, ThreadPoolExecutor(1, "planner")
        self._ahead: deque[Future[tuple[T, dict[str, Any]]]] = deque()
        self._delivered = self._state()

    @abstractmethod
    def _prepare(self) -> T: ...

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """Return the state after the last prepared step. Later steps must not mutate it."""

    @abstractmethod
    def _seek(self, state: Mapping[str, Any], allow_changed_data: bool) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while len(self._ahead) <= self._steps_ahead:
            self._ahead.append(self._thread.submit(lambda: (self._prepare(), self._state())))
        # A step that failed stays first in line, since those behind it have lost their place.
        step, self._delivered = self._ahead[0].result()
        self._ahead.popleft()
        return step

    def state_dict(self) -> dict[str, Any]:
        return self._delivered

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None:
        wait(self._ahead)
        self._seek(state, allow_changed_data)
        self._ahead.clear()
        self._delivered = self._state()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._close()


@dataclass
class Batches:
    """Each batch's samples, and the dropped ones, as indices into the lengths."""

    members: list[list[int]] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)


def pack(lengths: Iterable[int], capacity: int, open_packs: int = 1) -> Batches:
    """Pack samples as `tokenstream.Packer` does, and drop those that no pack could hold."""
    batches, packer = Batches(), tokenstream.Packer(capacity, open_packs)
    for sample, length in enumerate(lengths):
        if length > capacity:
            batches.dropped.append(sample)
            continue
        chosen = packer.place(length)
        if chosen == len(batches.members):
            batches.members.append([])
        batches.members[chosen].append(sample)
    return batches


def group_by_length(
    lengths: Iterable[int], budget: int, *, shortest: int, longest: int, most_samples: int
) -> Batches:
    """Bucket samples by length, and emit a bucket when one more would reach the token budget.

    A bucket's last sample may be its longest, so a padded batch can overshoot the budget a little.
    """
    edges = [shortest + k * (longest - shortest) / _BUCKETS for k in range(1, _BUCKETS + 1)]
    buckets: list[dict[int, int]] = [{} for _ in edges]
    batches = Batches()
    for sample, length in enumerate(lengths):
        if not shortest <= length <= longest:
            batches.dropped.append(sample)
            continue
        bucket = buckets[bisect.bisect_left(edges, length)]
        bucket[sample] = length
        if max(bucket.values()) * (len(bucket) + 1) >= budget or len(bucket) >= most_samples:
            batches.members.append(list(bucket))
            bucket.clear()
    batches.members += [list(bucket) for bucket in buckets if bucket]
    return batches


class Window(Protocol[T_co]):
    """Consecutive samples of the global order, and the batches that they form."""

    @property
    def batches(self) -> Batches: ...

    def load(self, members: Sequence[int]) -> T_co: ...

    def why_dropped(self, sample: int) -> str:
        """Return a message that names the sample, and the setting that would keep it."""


@dataclass(frozen=True)
class _Cursor:
    # The source's state before the window.
    source: Mapping[str, Any]
    consumed: int = 0
    # A checksum of the window's batches, to notice that new settings or labels changed them.
    checksum: int = 0
    dropped_before: int = 0


@dataclass(frozen=True)
class Step(Generic[T]):
    # This rank's batches, one for each round of accumulation.
    batches: list[T]
    # Counted over all ranks, in all windows planned since the run began.
    dropped_samples: int


class PlannedStream(PrefetchingStream[Step[T]]):
    """Deals out the batches of an endless `source`, which gives every rank the same windows."""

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
        return migrations.PACKED_STREAM.dump(asdict(self._cursor))

    def _seek(self, state: Mapping[str, Any], allow_changed_data: bool) -> None:
        cursor = _Cursor(**migrations.PACKED_STREAM.load(state, "The state of the packed data"))
        self._source.load_state_dict(cursor.source, allow_changed_data=allow_changed_data)
        # The source's own state, which describes the data as it is now.
        self._cursor = replace(cursor, source=self._source.state_dict())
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
            self._cursor = replace(self._cursor, consumed=consumed + 1)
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
        self._cursor = replace(self._cursor, consumed=consumed, checksum=checksum)
        return window
