"""Preparing steps ahead on a thread, with a state that counts only those that were delivered."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, Self, TypeVar

T = TypeVar("T")


class PrefetchingStream(ABC, Generic[T]):
    """A subclass makes one step after another, and never sees two of its methods run at once."""

    def __init__(self, steps_ahead: int) -> None:
        self._steps_ahead, self._thread = steps_ahead, ThreadPoolExecutor(1, "planner")
        self._ahead: deque[Future[tuple[T, dict[str, Any]]]] = deque()
        self._delivered = self._state()

    @abstractmethod
    def _prepare(self) -> T: ...

    @abstractmethod
    def _state(self) -> dict[str, Any]:
        """After the last step that was prepared. Later steps must not change what it returns."""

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
