"""Where a stream stands among its epochs and, in a DataLoader, among the workers' turns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from tokenstream._errors import StateError


@dataclass(frozen=True)
class Turn:
    """Workers take the steps in turn, as a DataLoader asks them to, so the order stays the same."""

    worker: int
    workers: int
    global_batch: int


@dataclass(frozen=True)
class Cursor:
    #: The epoch with which this loop began.
    epoch: int = 0
    position: int = 0
    #: Only in a worker: its turn, and how many steps from `position` on are other workers'.
    turn: Turn | None = None
    skip: int = 0

    def saved(self) -> dict[str, Any]:
        """What a state holds besides the position."""
        extra: dict[str, Any] = {"epoch": self.epoch} if self.epoch else {}
        return extra | ({"turn": asdict(self.turn), "skip": self.skip} if self.turn else {})

    @classmethod
    def restored(cls, position: int, state: Mapping[str, Any], turn: Turn | None) -> Self:
        """`turn` is that of this process, if it is a worker."""
        epoch, skip = state.get("epoch", 0), state.get("skip", 0)
        if not all(type(count) is int and 0 <= count < 2**31 for count in (epoch, skip)):
            raise StateError(f"the state's epoch and skip cannot be {epoch!r} and {skip!r}")
        if turn is None or "turn" not in state:
            return cls(epoch, position)
        if state["turn"] != asdict(turn):
            raise StateError(
                f"the state is that of the DataLoader worker {state['turn']}, but this one is "
                f"{asdict(turn)}. Resume with the workers, ranks and batch size that saved it; "
                "only state_dict(after=batch) fits any"
            )
        return cls(epoch, position, turn, skip)
