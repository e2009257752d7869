"""Decodes the values of `objects` columns, which the native reader hands over as JSON."""

import json
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from tokenstream._errors import DataError
from tokenstream._messages import harmless

_EPOCH = datetime(1970, 1, 1)


def decode_objects(
    name: str, values: Any, row_ids: Any, locate: Callable[[int], str | None]
) -> None:
    """Decode, in place, the values of an `objects` column that the native reader left as JSON."""
    for row, value in enumerate(values):
        try:
            if isinstance(value, str):
                values[row] = json.loads(value)
            elif isinstance(value, tuple):
                values[row] = _load_marked(*value)
        except (ValueError, OverflowError, RecursionError) as error:
            place = harmless(locate(int(row_ids[row])) or "")
            raise DataError(f"{place}: column {name!r} cannot be read: {error}") from None


def _load_marked(text: str, blob: bytes) -> Any:
    """Decode a parquet value in which `nested.rs` has marked the types that JSON lacks."""

    def convert(fields: dict[str, Any]) -> Any:
        match next(iter(fields.items()), None):
            case "\0bytes", [start, end]:
                return blob[start:end]
            case "\0map", [keys, values]:
                return list(zip(keys, values, strict=True))
            case "\0decimal", [unscaled, scale]:
                return Decimal(f"{unscaled}e{-scale}")
            case "\0date", [days]:
                return date(1970, 1, 1) + timedelta(days)
            case "\0time", [nanoseconds]:
                return _time(nanoseconds)
            case "\0timestamp", [nanoseconds, is_utc]:
                return _timestamp(nanoseconds, is_utc)
        return fields

    return json.loads(text, object_hook=convert)


def _timestamp(nanoseconds: int, is_utc: bool) -> datetime | np.datetime64:
    if nanoseconds % 1000:
        return np.datetime64(nanoseconds, "ns")
    moment = _EPOCH + timedelta(microseconds=nanoseconds // 1000)
    return moment.replace(tzinfo=UTC) if is_utc else moment


def _time(nanoseconds: int) -> time | np.timedelta64:
    if nanoseconds % 1000:
        return np.timedelta64(nanoseconds, "ns")
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).time()
