"""Checks of arguments, each raising a `SettingsError` that names the argument."""

import operator
from collections.abc import Callable, Collection
from typing import Any

from tokenstream._errors import SettingsError
from tokenstream._ranks import rank_and_world_size


def integer(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """`value` as a plain int, which numpy's integers are not."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SettingsError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise SettingsError(f"{name} must be {bound}, not {number}")
    return number


def optional_integer(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"{name} must be a string, not {value!r}")
    return value


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if value not in allowed:
        listed = ", ".join(repr(one) for one in allowed if one is not None)
        raise SettingsError(f"{name} must be one of {listed}, not {value!r}")
    return value


def progress(value: Any) -> Callable[[int, int], object]:
    """Checked at once, since a call comes only when indexing is slow."""
    if value and not callable(value):
        raise SettingsError(f"progress must be a function of (done, total), not {value!r}")
    return value or (lambda done, total: None)


def order(shuffle: Any, seed: Any) -> dict[str, Any]:
    return {
        "shuffle": flag("shuffle", shuffle),
        "seed": integer("seed", seed, -(2**63), 2**64 - 1) % 2**64,
    }


def schedule(
    batch_size: Any, rank: Any, world_size: Any, epochs: Any, drop_last: Any
) -> dict[str, Any]:
    rank, world_size = rank_and_world_size(
        optional_integer("rank", rank, 0), optional_integer("world_size", world_size)
    )
    if rank >= world_size:
        raise SettingsError(
            f"rank must be at most {world_size - 1}, not {rank}; "
            "set world_size to the number of ranks"
        )
    try:
        epochs = optional_integer("epochs", epochs)
    except SettingsError as error:
        raise SettingsError(f"{error}; epochs=None never ends") from None
    return {
        "batch_size": integer("batch_size", batch_size),
        "rank": rank,
        "world_size": world_size,
        "epochs": epochs,
        "drop_last": flag("drop_last", drop_last),
    }
