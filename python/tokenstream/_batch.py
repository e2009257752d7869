"""The batches that a stream yields, and the settings with which the native loader builds them."""

from __future__ import annotations

import json
from collections.abc import Callable, ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import asdict, dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import _native
from tokenstream._data import Data, Request
from tokenstream._errors import DataError, SettingsError, TokenizerError
from tokenstream._manifest import IDS_COLUMN
from tokenstream._tokenizer import Padding, Tokenizer

if TYPE_CHECKING:
    import torch


_EPOCH = datetime(1970, 1, 1)


class LazyTexts(Sequence[str]):
    """A sequence of strings that are built only when the first is read."""

    def __init__(self, texts: _native.Texts) -> None:
        self._texts = texts

    @cached_property
    def _list(self) -> list[str]:
        return self._texts.to_list()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._list[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._list)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (LazyTexts, list, tuple)):
            return self._list == list(other)
        return NotImplemented

    def __repr__(self) -> str:
        return repr(self._list)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return list, (self._list,)


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's rows of one step. The caller owns the arrays, and may keep or change them.

    A batch is also a mapping of a model's inputs: `input_ids`, `attention_mask` and the columns.
    Without ids, it has `row_ids` and `text` in their place. `len` counts rows, not keys.
    """

    # Not a registered Mapping, which a DataLoader would turn into a dict.

    #: [B]: each row's position in the unshuffled, unfiltered source.
    row_ids: NDArray[np.int64]
    #: Empty when the main column holds token ids.
    text: Sequence[str]
    #: [B, length], with a tokenizer or a column of token ids; the mask is 0 on padding.
    input_ids: NDArray[np.int64] | None
    attention_mask: NDArray[np.int64] | None
    #: One [B] array for each name in `columns`. An integer list is one int64 array a row.
    #: And one for each name in `objects`, of bytes, str, numbers, lists, dicts or None.
    columns: dict[str, NDArray[Any]]
    _end: int
    #: The epoch in which this step begins, from 0. It is the same on all ranks.
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.row_ids)

    def __getitem__(self, key: str) -> Any:
        return {"row_ids": self.row_ids, "text": self.text, **self._inputs}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def keys(self) -> KeysView[str]:
        return self._inputs.keys()

    def values(self) -> ValuesView[Any]:
        return self._inputs.values()

    def items(self) -> ItemsView[str, Any]:
        return self._inputs.items()

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def to(self, device: str | int | torch.device, non_blocking: bool = False) -> dict[str, Any]:
        """Return the mapping as a dict: numbers as tensors on `device`, and the rest as lists."""
        import torch

        def moved(values: Any) -> Any:
            if not hasattr(values, "dtype") or values.dtype.hasobject:
                return list(values)
            return torch.from_numpy(values).to(device, non_blocking=non_blocking)

        return {key: moved(values) for key, values in self.items()}

    @property
    def _inputs(self) -> dict[str, Any]:
        if self.input_ids is None:
            return {"row_ids": self.row_ids, "text": self.text, **self.columns}
        return {**self.columns, "input_ids": self.input_ids, "attention_mask": self.attention_mask}


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The settings that turn a stream's rows into batches."""

    order: dict[str, Any]
    schedule: dict[str, Any]
    tokenizer: Tokenizer | None
    padding: Padding
    prefix: str

    def check_prepared(self, request: Request) -> None:
        """Refuse shards that were prepared with another tokenizer."""
        for folder, manifest in request.manifests.items():
            ours, theirs = self.tokenizer, manifest.tokenizer
            if ours and theirs and theirs["fingerprint"] != ours.fingerprint:
                raise TokenizerError(
                    f"{folder} was prepared with another tokenizer ({theirs['name']}) "
                    f"than {ours.path}; prepare it again, or pass that tokenizer"
                )

    def loader(self, data: Data) -> _native.Loader:
        request, padding, tokenizer = data.request, self.padding, self.tokenizer
        stored_ids = None
        if data.holds_ids:
            stored_ids = request.options.column if tokenizer else None
            padding = replace(padding, pad_id=padding.pad_id or 0)
            if self.prefix or (padding.add_special_tokens and not tokenizer):
                name = "prefix" if self.prefix else "add_special_tokens"
                raise SettingsError(f"{name} cannot apply: {request.options.column!r} holds ids")
        elif not tokenizer:
            if self.prefix or padding != Padding(None, padding.side, None, False):
                names = "max_length, pad_id, prefix and add_special_tokens"
                raise SettingsError(f"{names} need a tokenizer")
        elif not (self.prefix or tokenizer.splits_special_tokens):
            stored_ids = IDS_COLUMN if _stored_ids_suffice(request, padding.length) else None
        settings = {
            "order": {"sources": data.sources(), **self.order},
            "schedule": self.schedule,
            "columns": request.options.columns,
            "prefix": self.prefix,
            "stored_ids": stored_ids,
            "padding": None if padding.pad_id is None else asdict(padding),
        }
        native = tokenizer.native if tokenizer else None
        return _native.Loader(data.native, native, json.dumps(settings))


def _stored_ids_suffice(request: Request, length: int | None) -> bool:
    """Return whether prepared shards store enough ids. If not, their text is tokenised again."""
    limits = [m.tokenizer["max_length"] for m in request.manifests.values() if m.tokenizer]
    enough = all(limit is None or (length is not None and length <= limit) for limit in limits)
    return request.has_stored_ids and enough


def decode_objects(name: str, values: Any, row_ids: Any, locate: Callable[[int], str]) -> None:
    """Decode, in place, the values of an `objects` column that the native reader left as JSON."""
    for row, value in enumerate(values):
        try:
            if isinstance(value, str):
                values[row] = json.loads(value)
            elif isinstance(value, tuple):
                values[row] = _load_marked(*value)
        except (ValueError, OverflowError, RecursionError) as error:
            place = locate(int(row_ids[row]))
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
