"""A stream's saved state: a position, and fingerprints of the settings, data and held-out rows."""

import base64
import hashlib
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._batching import Batching
from tokenstream._data import Data
from tokenstream._errors import DataChangedError, StateError, check_version
from tokenstream._tokenizer import Padding

# Version 1 lacks a cursor's epoch and turn. Versions 1 and 2 lack the rows of each source, the
# held-out rows, and each file's second fingerprint.
VERSION = 3
# With more files than this, neighbours share a fingerprint, so that a state stays small.
_MAX_FINGERPRINTS = 32

_HASH_BYTES = 8
_UNPACKED: dict[str, Any] = {"pack": False}


@dataclass(frozen=True)
class Identity:
    """The settings and data that must match for a position to mean the same rows."""

    #: The arguments that decide the order.
    settings: dict[str, Any]
    #: The options of the native order, with the rows of each source.
    order: dict[str, Any]
    files: int
    #: For each file or run of files: a name, for messages, and its fingerprints.
    data: list[list[str]]

    @classmethod
    def of(cls, data: Data, batching: Batching) -> Self:
        request, files, order = data.request, data.files, batching.order
        total = sum(source.weight for source in request.sources)
        settings = {
            **order,
            "filter": request.filter,
            "column": request.options.column,
            "columns": list(request.options.columns),
            "weights": [source.weight / total for source in request.sources],
        }
        if packing := batching.of_packing():
            settings["pack"] = packing
        # Moving a file from one source of a mixture to the next changes the order too.
        owners = [number for number, source in enumerate(request.sources) for _ in source.files]
        marks = [
            (owner, file.rows, file.fingerprint) for owner, file in zip(owners, files, strict=True)
        ]
        names, order = [file.path.name for file in files], {**order, "sources": data.sources()}
        return cls.of_files(settings, order, names, marks, data.headings())

    @classmethod
    def of_files(
        cls,
        settings: dict[str, Any],
        order: dict[str, Any],
        files: list[str],
        *marks: Sequence[object],
    ) -> Self:
        """Build an identity. Each of `marks` has an item per file, and gives one fingerprint."""
        size = -(-len(files) // _MAX_FINGERPRINTS)
        runs = []
        for start in range(0, len(files), size):
            first, *others = files[start : start + size]
            parts = (repr(items[start : start + size]).encode() for items in marks)
            digests = (hashlib.sha256(part).hexdigest()[:16] for part in parts)
            runs.append([f"one of {first} to {others[-1]}" if others else first, *digests])
        return cls(settings, order, len(files), runs)

    @property
    def rows(self) -> list[int]:
        """The kept rows of each source."""
        return [source["rows"] for source in self.order["sources"]]

    def save(self, position: int, **extra: Any) -> dict[str, Any]:
        return {
            "version": VERSION,
            "position": position,
            **extra,
            "settings": {**self.settings},
            "rows": self.rows,
            "files": self.files,
            "data": [list(run) for run in self.data],
        }

    def position_in(self, state: Mapping[str, Any], allow_changed_data: bool = False) -> int:
        """Check `state` against this identity, and return the position to resume at."""
        with reading_state():
            check_version("the state", state["version"], VERSION, StateError)
            position = state["position"]
            now, saved = _UNPACKED | self.settings, _UNPACKED | state["settings"]
            settings = {name: saved[name] for name in now}
            change = self._change_since(state)
        if type(position) is not int or not 0 <= position < 2**62:
            raise StateError(f"the state's position cannot be {position!r}")

        differences = [
            f"{name}={settings[name]!r}, but this stream has {name}={ours!r}"
            for name, ours in now.items()
            if settings[name] != ours
        ]
        if differences:
            raise StateError(f"the state was saved with {'; and with '.join(differences)}")
        if not change:
            return position
        if not allow_changed_data:
            message = f"the data is not what the state was saved from: {change}"
            error = DataChangedError(message, option="allow_changed_data")
            error.add_note("load_state_dict(state, allow_changed_data=True) accepts the change.")
            raise error
        with reading_state():
            return self._same_place(position, state.get("rows", self.rows))

    def require_same(self, earlier: Self) -> None:
        """Refuse data that has changed since a running stream opened it."""
        if change := self._change_since(earlier.save(0)):
            raise DataChangedError(f"the data is not what the stream opened: {change}")

    def _change_since(self, state: Mapping[str, Any]) -> str | None:
        """Describe the files that differ from those in `state`, or return None if none do."""
        files, data = int(state["files"]), [list(map(str, run)) for run in state["data"]]
        if files != self.files or len(data) != len(self.data):
            change = f"there were {files} files and there are now {self.files}"
            if max(files, self.files) <= _MAX_FINGERPRINTS:
                then, now = ({name for name, *_ in runs} for runs in (data, self.data))
                change += "".join(f"; {name} is gone" for name in sorted(then - now))
                change += "".join(f"; {name} is new" for name in sorted(now - then))
            return change
        known = 1 if state["version"] < 3 else None
        changed = [
            f"{name} has changed" if name == old_name else f"{name} is in the place of {old_name}"
            for (name, *digests), (old_name, *old_digests) in zip(self.data, data, strict=True)
            if digests[:known] != old_digests
        ]
        return "; ".join(changed) or None

    def _same_place(self, position: int, old_rows: list[int]) -> int:
        """Return the position that lies in the same epoch, and as many rows into it."""
        sources = zip(self.order["sources"], old_rows, strict=True)
        old_sources = [{**source, "rows": rows} for source, rows in sources]
        old = _native.Order(json.dumps({**self.order, "sources": old_sources}))
        new = _native.Order(json.dumps(self.order))
        epoch = old.epoch_at(position)
        return min(new.start_of(epoch) + position - old.start_of(epoch), new.start_of(epoch + 1))


@contextmanager
def reading_state() -> Iterator[None]:
    """Report a missing or ill-formed part of a state as a `StateError`."""
    try:
        yield
    except StateError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        cause = f"this is not a stream's state ({error!r})"
        raise StateError(f"{cause}; pass the dict that state_dict() returned") from None


class Holdout:
    """Keeps held-out rows out of training when a run continues on changed data.

    Rows are held out by number, so adding or removing one may put others in their places. A state
    therefore stores a short hash of each held-out row's main column.
    """

    def __init__(self, data: Data, count: int) -> None:
        hashes = [hashed for _, hashed in _hashed_rows(data, count, "holdout")] if count else []
        self._encoded = base64.b64encode(b"".join(hashes)).decode()

    def saved(self) -> dict[str, str]:
        """Return the hashes as a state stores them."""
        return {"held_out": self._encoded} if self._encoded else {}

    def check_kept(self, state: Mapping[str, Any], data: Data) -> None:
        """Refuse changed `data` in which other rows are held out than when `state` was saved."""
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
    """Yield the id of each row of a split, and the hash of its main column."""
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
