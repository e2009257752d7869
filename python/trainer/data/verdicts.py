"""How published tables of pairs, and users' scores, say which clip is the better."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

from trainer.data.tables import WholeTable


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairLayout:
    # The columns of the two clips: their paths, or else whole pictures.
    sides: tuple[str, ...]
    holds_files: bool
    label: str
    # By a label's value, the sides from winner to loser. A tie has none.
    orders: Mapping[object, tuple[int, ...]]
    # The layout's column that says the opposite of `label`.
    opposite: str | None = None

    def ranked(self, column: str, label: object) -> list[str]:
        label = label.strip() if isinstance(label, str) else label
        if type(label) not in (str, float, int) or label not in self.orders:
            raise ValueError(
                f"its {column} is {label!r:.40}, not one of {', '.join(map(repr, self.orders))}. "
                "--filter can leave such rows out"
            )
        return [self.sides[side] for side in self.orders[label]]


_LAYOUTS = (
    # VideoGen-RewardBench
    PairLayout(
        sides=("path_A", "path_B"),
        holds_files=False,
        label="Overall",
        orders={"A": (0, 1), "B": (1, 0), "same": ()},
    ),
    # Pick-a-Pic
    PairLayout(
        sides=("jpg_0", "jpg_1"),
        holds_files=True,
        label="label_0",
        opposite="label_1",
        orders={1: (0, 1), 0: (1, 0), 0.5: ()},
    ),
)
PAIR_COLUMNS = ", or ".join(" and ".join(layout.sides) for layout in _LAYOUTS)


def pair_layout(table: WholeTable) -> PairLayout | None:
    """With its sides as the table spells them."""
    for layout in _LAYOUTS:
        sides = tuple(filter(None, map(table.find, layout.sides)))
        if len(sides) == len(layout.sides):
            return dataclasses.replace(layout, sides=sides)
    return None


def checked_score(column: str, cell: object) -> float:
    # One word among a CSV's scores makes them all text.
    with suppress(ValueError):
        if isinstance(cell, int | float | Decimal | str) and math.isfinite(score := float(cell)):
            return score
    raise ValueError(f"its {column} is {cell!r:.40}, not a finite number")
