"""The settings that turn a stream's rows into batches, and the reading of those batches."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tokenstream import _native
from tokenstream._batch import Batch, LazyTexts, labels_of
from tokenstream._data import Data, Request
from tokenstream._errors import SettingsError, TokenizerError
from tokenstream._manifest import IDS_COLUMN
from tokenstream._objects import decode_objects
from tokenstream._packing import Documents, Packing
from tokenstream._processes import Cursor
from tokenstream._tokenizer import Padding, Tokenizer

# How many documents are read at a time to be packed. The rows do not depend on it.
_DOCUMENTS = 32
_UNPACKED = {"batch_size": _DOCUMENTS, "rank": 0, "world_size": 1, "drop_last": False}


@dataclass(frozen=True, kw_only=True)
class Batching:
    """The settings that turn a stream's rows into batches."""

    order: dict[str, Any]
    schedule: dict[str, Any]
    tokenizer: Tokenizer | None
    padding: Padding
    prefix: str
    labels: bool = False

    @property
    def packs(self) -> bool:
        return self.padding.eos_id is not None

    def of_packing(self) -> dict[str, Any] | None:
        """Return the settings that decide the packed rows, as a state stores them."""
        if not self.packs:
            return None
        tokenizer = self.tokenizer
        return {
            "max_length": self.padding.length,
            "eos_id": self.padding.eos_id,
            "add_special_tokens": self.padding.add_special_tokens,
            "split_special_tokens": bool(tokenizer and tokenizer.splits_special_tokens),
            "prefix": self.prefix,
            "tokenizer": tokenizer and tokenizer.fingerprint[:16],
        }

    def check_prepared(self, request: Request) -> None:
        """Refuse shards that were prepared with another tokenizer."""
        for folder, manifest in request.manifests.items():
            ours, theirs = self.tokenizer, manifest.tokenizer
            if ours and theirs and theirs["fingerprint"] != ours.fingerprint:
                raise TokenizerError(
                    f"{folder} was prepared with another tokenizer ({theirs['name']}) "
                    f"than {ours.name}; prepare it again, or pass that tokenizer"
                )

    def loader(self, data: Data) -> _native.Loader:
        request, padding, tokenizer = data.request, self.padding, self.tokenizer
        padding = replace(padding, length=None) if self.packs else padding
        stored_ids = None
        if data.holds_ids:
            stored_ids = request.options.column if tokenizer else None
            padding = replace(padding, pad_id=padding.pad_id or 0)
            if self.prefix or (padding.add_special_tokens and not tokenizer):
                name = "prefix" if self.prefix else "add_special_tokens"
                raise SettingsError(f"{name} cannot apply: {request.options.column!r} holds ids")
        elif not tokenizer:
            if self.prefix or self.labels or padding != Padding(None, padding.side, None, False):
                names = "max_length, pad_id, prefix, add_special_tokens, labels and pack"
                raise SettingsError(f"{names} need a tokenizer")
        elif not (self.prefix or tokenizer.splits_special_tokens):
            stored_ids = IDS_COLUMN if _stored_ids_suffice(request, padding.length) else None
        settings = {
            "order": {"sources": data.sources(), **self.order},
            "schedule": self.schedule | _UNPACKED if self.packs else self.schedule,
            "columns": request.options.columns,
            "prefix": self.prefix,
            "stored_ids": stored_ids,
            "padding": None if padding.pad_id is None else asdict(padding),
        }
        native = tokenizer.native if tokenizer else None
        return _native.Loader(data.native, native, json.dumps(settings))

    def read(
        self, loader: _native.Loader, data: Data, cursor: Cursor, prefetch: int | None
    ) -> Iterator[Batch]:
        """Start the reader threads, which stop when the result is dropped."""
        start = partial(loader.start, cursor.epoch, cursor.position, data.request.threads)
        if not self.packs:
            running = start(prefetch, cursor.skip, cursor.stride)
            return map(partial(self._batch, data), iter(running.next, None))
        assert self.padding.length
        packing = Packing(
            length=self.padding.length,
            pad_id=self.padding.pad_id or 0,
            schedule=self.schedule,
            epoch_at=loader.epoch_at,
        )
        rows = self.schedule["batch_size"] * self.schedule["world_size"]
        running = start(prefetch and -(-prefetch * rows // _DOCUMENTS), 0, 1)
        documents = map(_documents, iter(running.next, None))
        return packing.batches(documents, cursor.packed_rows, cursor.skip, cursor.stride)

    def _batch(self, data: Data, parts: "_native._Batch") -> Batch:
        row_ids, texts, tokens, arrays, end, epoch = parts
        options = data.request.options
        columns = dict(zip((*options.columns, *options.objects), arrays, strict=True))
        for name in options.objects:
            decode_objects(name, columns[name], row_ids, data.native.locate)
        (ids, mask), labels = tokens or (None, None), None
        if self.labels and ids is not None and mask is not None:
            # Nor is an id predicted from the padding on its left.
            labels = labels_of(ids, mask & np.hstack([mask[:, :1], mask[:, :-1]]))
        text = () if texts is None else LazyTexts(texts)
        return Batch(row_ids, text, ids, mask, columns, (end, 0), epoch, labels)


def _documents(parts: "_native._Batch") -> Documents:
    row_ids, _, tokens, _, end, epoch = parts
    assert tokens
    return Documents(row_ids, *tokens, end, epoch)


def _stored_ids_suffice(request: Request, length: int | None) -> bool:
    """Return whether prepared shards store enough ids. If not, their text is tokenised again."""
    limits = [m.tokenizer["max_length"] for m in request.manifests.values() if m.tokenizer]
    enough = all(limit is None or (length is not None and length <= limit) for limit in limits)
    return request.has_stored_ids and enough
