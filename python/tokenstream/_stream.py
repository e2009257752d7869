"""The stream that training loops iterate over."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from tokenstream import _checks as check
from tokenstream._batch import Batch
from tokenstream._batching import Batching
from tokenstream._checks import MAX_ROW_BYTES, PathLike, Progress, ReadOptions
from tokenstream._data import Data, Request
from tokenstream._errors import DataChangedError, SettingsError, StateError, despite_damage
from tokenstream._messages import harmless
from tokenstream._processes import (
    Board,
    Cursor,
    Turn,
    current_turn,
    in_process_group,
    refuse_second_split,
)
from tokenstream._sources import SourceLike
from tokenstream._state import Holdout, Identity
from tokenstream._tokenizer import Padding, TokenizerLike, load_tokenizer


class Stream:
    """A stream of one rank's batches, whose order depends only on the data, seed and epoch.

    Construction checks every argument and indexes any file that needs it. A stream is its own
    iterator: like a file, it continues from its current position. Once exhausted, it yields
    nothing until `set_epoch` is called.

    Args:
        source: A file, folder, glob or comma list, local or at a URL; a list of those; or
            `{source: weight}`.
        batch_size: Rows per step on this rank.
        column: The column of texts or of token ids. Rows where it is empty are skipped.
        shuffle: Whether to permute all rows, anew each epoch.
        seed: The seed of the shuffle.
        epochs: Passes over the data in one loop. `None` never ends.
        filter: An SQL condition on any columns, such as `"aesthetic_score > 4.5"`.
        tokenizer: A `tokenizer.json`, a folder or Hugging Face id with one, or a tokenizer of
            transformers or tokenizers.
        max_length: The length to pad or truncate to. `None` pads to each batch's longest row.
        labels: Whether to add a causal language model's labels, which ignore the padding.
        pack: Whether to fill rows of `max_length` with whole documents, each with an end-of-text
            id, and with labels and position ids that keep them apart. A longer one is split.
        eos_id: That end-of-text id; by default the tokenizer's.
        padding_side: `"left"` or `"right"`.
        pad_id: The padding id; by default the tokenizer's, or 0 if there is no tokenizer.
        add_special_tokens: Whether to add the special tokens of the tokenizer's template.
        split_special_tokens: Whether a special token typed in a text, or the prefix, stays text.
        prefix: Text to put before each row when it is tokenised. `batch.text` omits it.
        rank: Which slice of each global batch to take. By default it is this process's rank in
            `torch.distributed`, or else the one that its launcher gave it.
        world_size: The number of ranks, by default found in the same way. With 1, this process
            reads every row.
        drop_last: Whether to drop an epoch's short last batch, or split it evenly.
        columns: Further columns for `batch.columns`.
        objects: Further columns of any type, such as binary or nested, which a file may lack.
        holdout: How many kept rows to set aside, the same ones whatever the seed.
        split: `"holdout"` streams those rows, and `"train"` the rest.
        skip_bad_rows: Whether to skip and count malformed rows, instead of raising.
        format: `"csv"`, `"tsv"`, `"text"`, `"jsonl"` or `"parquet"`; by default from each name.
        delimiter: The field separator of CSV and TSV files; by default detected.
        quoting: Whether their quotes follow CSV's rules; by default detected for TSV.
        escape: The character that escapes a quote in a field, as `"\\\\"` does in Spark's CSV.
        decimal_comma: Whether `1,234` is a fraction; by default detected.
        encoding: The encoding of text files, if not UTF-8 or UTF-16.
        max_row_bytes: The size limit of a row. A longer one counts as malformed.
        threads: Reader threads; by default one per core, up to four.
        prefetch: About how many batches to keep ready; by default what fits in 32 MB.
        cache_dir: Where indexes and downloads go; by default `$TOKENSTREAM_CACHE` or
            `~/.cache/tokenstream`.
        progress: Called with bytes done and the total while files are fetched, indexed or filtered.
    """

    _data: Data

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
        tokenizer: TokenizerLike | None = None,
        max_length: int | None = None,
        labels: bool = False,
        pack: bool = False,
        eos_id: int | None = None,
        padding_side: str = "right",
        pad_id: int | None = None,
        add_special_tokens: bool = False,
        split_special_tokens: bool = False,
        prefix: str = "",
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        columns: Sequence[str] = (),
        objects: Sequence[str] = (),
        holdout: int = 0,
        split: str = "train",
        skip_bad_rows: bool = False,
        format: str | None = None,
        delimiter: str | None = None,
        quoting: bool | None = None,
        escape: str | None = None,
        decimal_comma: bool | None = None,
        encoding: str | None = None,
        max_row_bytes: int = MAX_ROW_BYTES,
        threads: int | None = None,
        prefetch: int | None = None,
        cache_dir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._schedule = check.schedule(batch_size, rank, world_size, epochs, drop_last)
        self._ranks_are_default = rank is None and world_size is None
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
            escape=escape,
            decimal_comma=decimal_comma,
            encoding=encoding,
            max_row_bytes=max_row_bytes,
            skip_bad_rows=skip_bad_rows,
        )
        self._prefetch = check.optional_integer("prefetch", prefetch)
        padding = Padding(max_length, padding_side, pad_id, add_special_tokens)
        loaded = None if tokenizer is None else load_tokenizer(tokenizer, split_special_tokens)
        if split_special_tokens and not loaded:
            raise SettingsError("split_special_tokens needs a tokenizer")
        if check.flag("pack", pack):
            if columns or objects:
                raise SettingsError("pack joins rows, so it cannot give their columns or objects")
            padding = padding.for_packing(eos_id, loaded)
        elif eos_id is not None:
            raise SettingsError("eos_id needs pack=True")
        self._batching = Batching(
            order=self._order,
            schedule=self._schedule,
            tokenizer=loaded,
            padding=loaded.complete(padding) if loaded else padding,
            prefix=check.text("prefix", prefix),
            labels=check.flag("labels", labels),
        )
        self._request = Request(
            source, options, filter=filter, cache_dir=cache_dir, threads=threads, progress=progress
        )
        self._batching.check_prepared(self._request)

        self._cursor = self._loaded = Cursor()
        # Whether a loop has begun since the stream was last put somewhere.
        self._has_begun = False
        self._board = Board()
        self._closed = False
        # With the process that started them: a fork copies their queues, but not their threads.
        self._running: tuple[int, Iterator[Batch]] | None = None
        self._adopt(*self._open(self._request, progress))
        if epochs and drop_last and self._is_at_end():
            rows = f"{self.num_rows} rows{' to pack' * pack}"
            sizes = f"there are {rows}, and a global batch has {self._global_batch}"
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
        """The number of distinct rows in this split, over all ranks."""
        return self._loader.rows()

    @property
    def skipped(self) -> dict[str, int]:
        """The numbers of rows that are left out as `"empty"`, `"bad"` or `"filtered"`."""
        return dict(self._data.skipped)

    def locate(self, row_id: int) -> str:
        """Return the file and the line or row of one of `batch.row_ids`."""
        place = self._data.native.locate(check.integer("row_id", row_id, 0, 2**63))
        if place is None:
            raise SettingsError(f"the source has no row {row_id}")
        return harmless(place)

    def __len__(self) -> int:
        """Return the number of batches in a whole loop, which is the same on every rank."""
        if self._batching.packs:
            raise TypeError("a stream with pack=True has no length until it has been read")
        self._follow_process_group()
        epoch = self._cursor.epoch
        steps = self._loader.steps(epoch, self._loader.start_of(epoch))
        if steps is None:
            raise TypeError("a stream with epochs=None has no length")
        return steps

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop begin with this epoch's order, in a DataLoader's workers too.

        Rows before a loaded state are never repeated. An endless stream ignores its current epoch.
        """
        epoch, now = check.integer("epoch", epoch, 0), self._cursor
        if epoch == now.epoch and self._schedule["epochs"] is None:
            return
        if 0 < epoch - now.epoch < (epochs := self._schedule["epochs"] or 0):
            cause = f"every loop covers epochs={epochs}, so they overlap"
            warnings.warn(f"{cause}. With set_epoch, leave epochs at 1", stacklevel=2)
        kept = now if epoch > now.epoch else self._loaded
        start = self._loader.start_of(epoch)
        self._put(replace(kept, epoch=epoch) if kept.place > (start, 0) else Cursor(epoch, start))

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Return the stream's position as plain JSON values, which are the same on all ranks.

        Batches that were only prefetched do not count. When `DataLoader` workers do the iterating
        this object does not move, so pass the last batch used as `after`.
        """
        cursor = self._cursor
        if after is not None:
            cursor = Cursor(min(cursor.epoch, after.epoch), *after._end)
        return self._identity.save(cursor.position, **cursor.saved(), **self._holdout.saved())

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None:
        """Move to a saved position, which may be from another world size or batch size.

        Args:
            state: What `state_dict` returned.
            allow_changed_data: Whether to continue although rows or files have been mended, added
                or removed. If each source has as many rows as before, the position is exact.
                Otherwise it is in the same epoch and as many rows into it, and that one epoch may
                repeat or miss rows. A change that would train on a held-out row is still refused.

        Raises:
            DataChangedError: The data differs. If `allow_changed_data` could accept that, it is
                the error's `option`.
            StateError: A setting that decides the order differs, or this is no state.
        """
        position = None
        with suppress(DataChangedError):
            position = self._identity.position_in(state)
        if position is None:
            position = self._position_in_other_data(state, allow_changed_data)
        self._loaded = Cursor.restored(position, state, current_turn(self._global_batch))
        self._board.loads += 1
        epoch = self._cursor.epoch
        self._put(self._loaded)
        # A loader may load after set_epoch, which the end of the loop before must not undo.
        if epoch == self._loaded.epoch + 1 and self._is_at_end():
            self.set_epoch(epoch)
        elif epoch > self._loaded.epoch and self._loaded.turn:
            cause = f"the state was saved within epoch {self._loaded.epoch}"
            raise StateError(f"{cause}; resume with set_epoch({self._loaded.epoch}), not {epoch}")

    def close(self) -> None:
        """Stop the reader threads. Dropping the stream also stops them."""
        self._closed = True
        self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Batch]:
        refuse_second_split()
        self._follow_process_group()
        turn = current_turn(self._global_batch)
        if turn and self._has_begun and self._cursor.turn:  # A persistent worker's next loop.
            self._put(self._board.read())
        if not turn or turn.worker == 0:
            self._warn_of_a_useless_loop(turn)
        if not turn:
            return self
        if not self._cursor.turn:
            self._put(replace(self._cursor, turn=turn, skip=turn.worker))
        self._has_begun = True
        return iter(self._advance, None)

    def __next__(self) -> Batch:
        batch = self._advance()
        if batch is None:
            raise StopIteration
        return batch

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _running=None, _board=Board())
        twin._post()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker sees neither the loader that started it nor the process group.
        refuse_second_split()
        self._follow_process_group()
        return {**vars(self), "_running": None, "_data": None, "_loader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reopen()
        if not self._board.is_inherited:
            self._post()

    @property
    def _global_batch(self) -> int:
        return self._schedule["batch_size"] * self._schedule["world_size"]

    def _follow_process_group(self) -> None:
        """Adopt the rank of a process group that started after the stream was made."""
        if self._ranks_are_default and (now := in_process_group(self._schedule)) != self._schedule:
            self._schedule, self._batching = now, replace(self._batching, schedule=now)
            self._loader, self._running = self._batching.loader(self._data), None

    def _put(self, cursor: Cursor) -> None:
        self._cursor, self._running, self._has_begun = cursor, None, False
        self._post()

    def _post(self) -> None:
        if not current_turn(self._global_batch):
            self._board.post(self._cursor)

    def _is_at_end(self) -> bool:
        steps = self._loader.steps(self._cursor.epoch, self._cursor.position)
        if steps and self._batching.packs:  # Only packing tells how many rows the rest will fill.
            return next(self._read(), None) is None
        return steps is not None and steps <= self._cursor.skip

    def _warn_of_a_useless_loop(self, turn: Turn | None) -> None:
        cursor, epochs = self._cursor, self._schedule["epochs"]
        advice = "Call stream.set_epoch(epoch) before each loop"
        if epochs and cursor.position > self._loader.start_of(cursor.epoch + epochs):
            cause = f"the loaded state lies beyond epoch {cursor.epoch}, so this loop is empty"
            advice = "Begin with the epoch in which the state was saved"
        elif self._has_begun and self._is_at_end():
            cause = "this stream has reached its end, so this loop is empty"
        elif turn and self._board.repeats(cursor):
            cause = "this DataLoader is repeating the batches of its last pass"
        else:
            return
        warnings.warn(f"{cause}. {advice}", stacklevel=3)

    def _advance(self) -> Batch | None:
        if self._closed:
            raise SettingsError("the stream is closed")
        self._follow_process_group()
        return despite_damage(self._take, len(self._data.files), self._reopen)

    def _take(self) -> Batch | None:
        # Until the position is updated, an error or Ctrl-C must not leave the threads ahead of it.
        running, self._running = self._running, None
        cursor, self._has_begun = self._cursor, True
        if running is None or running[0] != os.getpid():
            running = os.getpid(), self._read()
        if (batch := next(running[1], None)) is not None:
            self._cursor = Cursor(cursor.epoch, *batch._end, cursor.turn, cursor.stride - 1)
            self._post()
        self._running = running
        return batch

    def _read(self) -> Iterator[Batch]:
        return self._batching.read(self._loader, self._data, self._cursor, self._prefetch)

    def _position_in_other_data(self, state: Mapping[str, Any], allow_changed_data: bool) -> int:
        # A stored state may count links and copies as files, and must resume with the same rows.
        request = self._request.with_repeats()
        if len(self._request.files) < len(request.files) == state["files"]:
            if self._order["holdout"]:  # The other split would not learn of them.
                cause = "the state counts links or copies that are now left out"
                raise DataChangedError(f"{cause}; list them all, in name order")
            data, identity, holdout = self._open(request)
            position = identity.position_in(state, allow_changed_data)
            self._adopt(data, identity, holdout)
            warnings.warn("the state counts repeated files, so they are read again", stacklevel=3)
            return position
        position = self._identity.position_in(state, allow_changed_data)
        self._holdout.check_kept(state, self._data)
        return position

    def _open(
        self, request: Request, progress: Progress | None = None
    ) -> tuple[Data, Identity, Holdout]:
        def attempt() -> tuple[Data, Identity, Holdout]:
            data, is_training = Data(request, progress), self._order["split"] == "train"
            holdout = Holdout(data, self._order["holdout"] if is_training else 0)
            return data, Identity.of(data, self._batching), holdout

        # Only reading the held-out rows can meet damage that `Data` has not repaired.
        files = len(request.files) if self._order["holdout"] else 0
        return despite_damage(attempt, files, reopen=lambda: None)

    def _adopt(self, data: Data, identity: Identity, holdout: Holdout) -> None:
        self._loader = self._batching.loader(data)
        self._request, self._data = data.request, data
        self._identity, self._holdout = identity, holdout

    def _reopen(self) -> None:
        """Open the data again, and refuse it if it has changed."""
        data, identity, holdout = self._open(self._request)
        identity.require_same(self._identity)
        self._adopt(data, identity, holdout)
