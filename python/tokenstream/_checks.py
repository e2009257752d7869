"""Checks of arguments, each raising a `SettingsError` that names the argument."""

import operator
from collections.abc import Collection
from typing import Any

from tokenstream._errors import SettingsError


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
        raise SettingsError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value
