"""Python values for the cells of `objects` columns."""

import json
from collections.abc import Callable
from typing import Any

from tokenstream._errors import DataError


def decode_objects(name: str, values: Any, row_ids: Any, locate: Callable[[int], str]) -> None:
    """Replaces each value that the native reader left as JSON."""
    for row, value in enumerate(values):
        try:
            values[row] = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            place = locate(int(row_ids[row]))
            raise DataError(f"{place}: column {name!r} cannot be read: {error}") from None
