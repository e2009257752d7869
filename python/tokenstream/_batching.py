"""How a stream's rows become batches: the settings of the native loader."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from tokenstream import _native
from tokenstream._data import Data, Request
from tokenstream._errors import SettingsError, TokenizerError
from tokenstream._manifest import IDS_COLUMN
from tokenstream._tokenizer import Padding, Tokenizer


@dataclass(frozen=True, kw_only=True)
class Batching:
    order: dict[str, Any]
    schedule: dict[str, Any]
    tokenizer: Tokenizer | None
    padding: Padding
    prefix: str

    def check_prepared(self, request: Request) -> None:
        """Refuses shards that were prepared with another tokenizer."""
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
    """Whether prepared shards hold all the ids wanted. If not, their text is tokenised again."""
    limits = [m.tokenizer["max_length"] for m in request.manifests.values() if m.tokenizer]
    enough = all(limit is None or (length is not None and length <= limit) for limit in limits)
    return request.has_stored_ids and enough
