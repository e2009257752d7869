"""Keeps held-out rows out of training when a run continues on changed data.

Rows are held out by their numbers, so adding or removing one may put others in their places.
A state therefore has a short hash of the main column of each held-out row.
"""

import base64
import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tokenstream import _checks as check
from tokenstream._batching import Batching
from tokenstream._data import Data
from tokenstream._errors import DataChangedError
from tokenstream._state import reading_state
from tokenstream._tokenizer import Padding

_HASH_BYTES = 8


class Holdout:
    """The rows that a training stream leaves out."""

    def __init__(self, data: Data, count: int) -> None:
        hashes = [hashed for _, hashed in _hashed_rows(data, count, "holdout")] if count else []
        self._encoded = base64.b64encode(b"".join(hashes)).decode()

    def saved(self) -> dict[str, str]:
        """What a state holds of them."""
        return {"held_out": self._encoded} if self._encoded else {}

    def check_kept(self, state: Mapping[str, Any], data: Data) -> None:
        """Refuses changed `data` in which other rows are held out than when `state` was saved."""
        if not self._encoded:
            return
        if state["version"] < 3:
            cause = f"a state of version {state['version']} does not record its held-out rows"
            warnings.warn(
                f"{cause}; if rows were added, removed or moved, others are held out now, "
                "and the run has trained on them",
                stacklevel=3,
            )
            return
        with reading_state():
            then, now = _hashes(state["held_out"]), _hashes(self._encoded)
            old_rows = sum(state["rows"])
        if then == now:
            return
        advice = "Mend or replace rows where they stand, without adding, removing or moving any"
        if old_rows != data.kept:
            cause = f"there were {old_rows:,} rows and there are now {data.kept:,}"
            raise DataChangedError(f"{cause}, so other rows would be held out. {advice}")
        # A held-out row that is no longer in its place has either been mended or moved.
        gone = then - now
        for row_id, hashed in _hashed_rows(data, 0, "train"):
            if hashed in gone:
                cause = "this row was held out, and would now be trained on"
                raise DataChangedError(f"{data.native.locate(row_id)}: {cause}. {advice}")


def _hashes(encoded: str) -> set[bytes]:
    joined = base64.b64decode(encoded)
    return {joined[at : at + _HASH_BYTES] for at in range(0, len(joined), _HASH_BYTES)}


def _hashed_rows(data: Data, holdout: int, split: str) -> Iterator[tuple[int, bytes]]:
    """Yields the id of each row of a split, and the hash of its main column."""
    sources = [{"rows": data.kept, "weight": 1}]
    batching = Batching(
        order={**check.order(False, 0), "holdout": holdout, "split": split, "sources": sources},
        schedule=check.schedule(batch_size=1, rank=0, world_size=1, epochs=1, drop_last=False),
        tokenizer=None,
        padding=Padding(None, "right", None, False),
        prefix="",
    )
    batches = batching.loader(data).start(0, 0, data.request.threads, None, 0, 1)
    for row_ids, texts, tokens, *_ in iter(batches.next, None):
        value = texts.to_list() if texts else tokens and tokens[0].tolist()
        yield row_ids.item(), hashlib.sha256(ascii(value).encode()).digest()[:_HASH_BYTES]
