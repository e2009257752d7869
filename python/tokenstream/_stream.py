"""The stream that training loops iterate over."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, replace
from typing import Any, Self

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._batch import Batch, LazyTexts
from tokenstream._data import Data, Progress, Request
from tokenstream._errors import DamagedIndexError, SettingsError, TokenizerError
from tokenstream._manifest import IDS_COLUMN
from tokenstream._objects import decode_objects
from tokenstream._options import MAX_ROW_BYTES, ReadOptions
from tokenstream._sources import PathLike, SourceLike
from tokenstream._state import Identity
from tokenstream._tokenizer import Padding, Tokenizer, load_tokenizer
from tokenstream._workers import LastStart


class Stream:
    """Batches for one rank, in an order that depends only on the data, seed and epoch.

    Construction checks every argument and indexes any file that needs it. A stream is its own
    iterator: like a file, it carries on from where it stands, and stays at its end once there.

    Args:
        source: A file, folder, glob or comma list; a list of those; or `{source: weight}`.
        batch_size: Rows a step on this rank.
        column: The column of texts or of token ids. Rows where it is empty are skipped.
        shuffle: Whether to permute all rows, anew each epoch.
        seed: Chooses the permutations.
        epochs: Passes over the data. `None` never ends.
        filter: An SQL condition on any columns, such as `"aesthetic_score > 4.5"`.
        tokenizer: A `tokenizer.json`, or a folder with one.
        max_length: Ids a row, keeping the first. `None` pads to each batch's longest row.
        padding_side: `"left"` or `"right"`.
        pad_id: By default the tokenizer's own, or 0 for a column of ids without one.
        add_special_tokens: Whether to add those of the tokenizer's template.
        prefix: Put before each text when it is tokenised; `batch.text` is without it.
        rank: Which slice of each global batch to take.
        world_size: The number of ranks.
        drop_last: Whether to drop an epoch's short last batch, or split it evenly.
        columns: Further columns for `batch.columns`.
        objects: Further columns of any type, such as binary or nested, which a file may lack.
        holdout: How many kept rows to set aside, the same ones whatever the seed.
        split: `"holdout"` streams those rows, and `"train"` the rest.
        skip_bad_rows: Whether to skip and count malformed rows, instead of raising.
        format: `"csv"`, `"tsv"`, `"text"`, `"jsonl"` or `"parquet"`; by default from each name.
        delimiter: Of CSV and TSV files; by default detected.
        quoting: Whether their quotes follow CSV's rules; by default detected for TSV.
        decimal_comma: Whether `1,234` is a fraction; by default detected.
        encoding: Of text files, if not UTF-8 or UTF-16.
        max_row_bytes: A longer row is a bad row.
        threads: Reader threads; by default one a core, up to four.
        prefetch: About how many batches to keep ready; by default what fits in 32 MB.
        cache_dir: Where indexes go; by default `$TOKENSTREAM_CACHE` or `~/.cache/tokenstream`.
        progress: Called with bytes done and the total while files are indexed or filtered.
    """

    def __init__(
        self,
        source: SourceLike,
        *,
        batch_size: int,
        column: str = "caption",
        shuffle: bool = True,
        seed: int = 0,
        epochs: int | None = 1,
        filter: str | None = None,
        tokenizer: PathLike | None = None,
        max_length: int | None = None,
        padding_side: str = "right",
        pad_id: int | None = None,
        add_special_tokens: bool = False,
        prefix: str = "",
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        columns: Sequence[str] = (),
        objects: Sequence[str] = (),
        holdout: int = 0,
        split: str = "train",
        skip_bad_rows: bool = False,
        format: str | None = None,
        delimiter: str | None = None,
        quoting: bool | None = None,
        decimal_comma: bool | None = None,
        encoding: str | None = None,
        max_row_bytes: int = MAX_ROW_BYTES,
        threads: int | None = None,
        prefetch: int | None = None,
        cache_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._schedule = check.schedule(batch_size, rank, world_size, epochs, drop_last)
        self._order = {
            **check.order(shuffle, seed),
            "holdout": check.integer("holdout", holdout, 0),
            "split": check.choice("split", split, ("train", "holdout")),
        }
        if split == "holdout" and not holdout:
            raise SettingsError('split="holdout" needs holdout, the number of rows to set aside')
        options = ReadOptions(
            column=column,
            columns=columns,
            objects=objects,
            format=format,
            delimiter=delimiter,
            quoting=quoting,
            decimal_comma=decimal_comma,
            encoding=encoding,
            max_row_bytes=max_row_bytes,
            skip_bad_rows=skip_bad_rows,
        )
        self._prefetch = check.optional_integer("prefetch", prefetch)
        self._prefix = check.text("prefix", prefix)
        self._padding = Padding(max_length, padding_side, pad_id, add_special_tokens)
        self._request = Request(
            source, options, filter=filter, cache_dir=cache_dir, threads=threads
        )
        self._tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
        if self._tokenizer:
            self._padding = self._tokenizer.complete(self._padding)
            _check_prepared_with(self._tokenizer, self._request)

        self._position = 0
        # Of every `_stride` steps this object takes one; only DataLoader workers skip any.
        self._steps_to_skip, self._stride = 0, 1
        self._last_start = LastStart()
        self._closed = False
        self._running: _native.Batches | None = None
        self._data = Data(self._request, progress)
        self._loader = self._new_loader()
        self._identity = Identity.of(self._data, self._order)
        global_batch = self._schedule["batch_size"] * self._schedule["world_size"]
        if (
            drop_last
            and epochs
            and len(self._request.sources) == 1
            and self.num_rows < global_batch
        ):
            sizes = f"there are {self.num_rows} rows, and a global batch has {global_batch}"
            warnings.warn(f"drop_last=True drops every row: {sizes}", stacklevel=2)

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # A DataLoader iterates only over an IterableDataset. `isinstance` asks for this attribute,
        # and by then torch is imported, even if it was not when the stream was made.
        if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
            base.register(Stream)
        return type(self)

    @property
    def num_rows(self) -> int:
        """The distinct rows of this split, over all ranks."""
        return self._loader.rows()

    @property
    def skipped(self) -> dict[str, int]:
        """How many rows of the source are left out as `"empty"`, `"bad"` or `"filtered"`."""
        return dict(self._data.skipped)

    def locate(self, row_id: int) -> str:
        """The file and line, or row, of one of `batch.row_ids`."""
        place = self._data.native.locate(check.integer("row_id", row_id, 0, 2**63))
        if place is None:
            raise SettingsError(f"the source has no row {row_id}")
        return place

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Where the stream stands, as plain JSON values that are the same on all ranks.

        Batches that were only prefetched do not count. When `DataLoader` workers do the iterating
        this object does not move, so pass the last batch used as `after`.
        """
        return self._identity.save(self._position if after is None else after._end)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Moves to a saved position, which may be from another world size or batch size."""
        self._position = self._identity.position_in(state)
        self._running = None
        self._last_start.forget()

    def close(self) -> None:
        """Stops the reader threads, as dropping the stream also does."""
        self._closed = True
        self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        torch_data = sys.modules.get("torch.utils.data")
        worker = torch_data and torch_data.get_worker_info()
        if not worker:
            return self
        if worker.id == 0 and self._last_start.repeats(self._position):
            warnings.warn(
                "this DataLoader is repeating the batches of its last pass, because its workers "
                "iterate over copies of the stream. Ask the stream for all your epochs and loop "
                "once, or call load_state_dict before each pass",
                stacklevel=2,
            )
        # Workers take turns, as a DataLoader asks them to, so the order stays the same.
        share = copy(self)
        share._steps_to_skip, share._stride = worker.id, worker.num_workers
        return iter(share._advance, None)

    def __next__(self) -> Batch:
        batch = self._advance()
        if batch is None:
            raise StopIteration
        return batch

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _running=None, _last_start=LastStart())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_running": None, "_data": None, "_loader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reopen()

    def _advance(self) -> Batch | None:
        if self._closed:
            raise SettingsError("the stream is closed")
        # One batch may meet damage in every file.
        for _ in self._data.files:
            try:
                return self._take()
            except DamagedIndexError:
                self._reopen()
        return self._take()

    def _take(self) -> Batch | None:
        # Until the position is updated, an error or Ctrl-C must not leave the threads ahead of it.
        running, self._running = self._running, None
        if running is None or running.is_inherited():
            threads, turn = self._request.threads, (self._steps_to_skip, self._stride)
            running = self._loader.start(self._position, threads, self._prefetch, *turn)
        parts = running.next()
        if parts is None:
            self._running = running
            return None
        row_ids, texts, tokens, arrays, end = parts
        options = self._request.options
        columns = dict(zip((*options.columns, *options.objects), arrays, strict=True))
        for name in options.objects:
            decode_objects(name, columns[name], row_ids, self.locate)
        input_ids, attention_mask = tokens or (None, None)
        batch = Batch(
            row_ids,
            () if texts is None else LazyTexts(texts),
            input_ids,
            attention_mask,
            columns,
            end,
        )
        self._position, self._steps_to_skip, self._running = end, self._stride - 1, running
        return batch

    def _reopen(self) -> None:
        data = Data(self._request)
        Identity.of(data, self._order).position_in(self.state_dict())
        self._data = data
        self._loader = self._new_loader()

    def _new_loader(self) -> _native.Loader:
        request, padding = self._request, self._padding
        sources = zip(request.sources, self._data.rows_by_source(), strict=True)
        stored_ids = None
        if self._data.holds_ids:
            stored_ids = request.options.column if self._tokenizer else None
            padding = replace(padding, pad_id=padding.pad_id or 0)
            if self._prefix or (padding.add_special_tokens and not self._tokenizer):
                name = "prefix" if self._prefix else "add_special_tokens"
                raise SettingsError(f"{name} cannot apply: {request.options.column!r} holds ids")
        elif not self._tokenizer:
            if self._prefix or padding != Padding(None, padding.side, None, False):
                names = "max_length, pad_id, prefix and add_special_tokens"
                raise SettingsError(f"{names} need a tokenizer")
        elif not self._prefix and _stored_ids_suffice(request, padding.length):
            stored_ids = IDS_COLUMN
        settings = {
            "order": {
                **self._order,
                "sources": [{"rows": rows, "weight": source.weight} for source, rows in sources],
            },
            "schedule": self._schedule,
            "columns": request.options.columns,
            "prefix": self._prefix,
            "stored_ids": stored_ids,
            "padding": None if padding.pad_id is None else asdict(padding),
        }
        tokenizer = self._tokenizer.native if self._tokenizer else None
        return _native.Loader(self._data.native, tokenizer, json.dumps(settings))


def _check_prepared_with(tokenizer: Tokenizer, request: Request) -> None:
    for folder, manifest in request.manifests.items():
        if manifest.tokenizer and manifest.tokenizer["fingerprint"] != tokenizer.fingerprint:
            raise TokenizerError(
                f"{folder} was prepared with another tokenizer ({manifest.tokenizer['name']}) "
                f"than {tokenizer.path}; prepare it again, or pass that tokenizer"
            )


def _stored_ids_suffice(request: Request, length: int | None) -> bool:
    """Whether prepared shards hold all the ids wanted. If not, their text is tokenised again."""
    limits = [m.tokenizer["max_length"] for m in request.manifests.values() if m.tokenizer]
    enough = all(limit is None or (length is not None and length <= limit) for limit in limits)
    return request.has_stored_ids and enough
