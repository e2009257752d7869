"""Encode captioned videos and pictures as the parquet that URSA trains on.

The source is cut into parts by its length alone, so the result is the same on any number of
ranks. A rerun writes only the parts that are missing or outdated, and encodes only those of their
rows that it has no codes for.
"""

import hashlib
import itertools
import math
import os
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from trainer.compute.world import World
from trainer.data.clips import ClipSource, Medium, Part, TableOptions, open_clips
from trainer.data.encoded_record import Record
from trainer.errors import UserError
from trainer.io.files import read_json
from trainer.io.footage import Framing, read_clip
from trainer.io.locations import locate_model
from trainer.io.media import FPS, Clip
from trainer.io.pictures import UnusableError
from trainer.io.terminal import log, progress_bar, progress_if_slow
from trainer.models.config_file import read_config
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import Encoder
from trainer.models.ursa.prompts import PromptTokenizer
from trainer.models.ursa.settings import SAMPLING_FILE, SamplingRecord
from trainer.recipes.ursa.encode.folder import EncodedFolder, Skipped, Stock
from trainer.recipes.ursa.encode.format_1 import add_receipts
from trainer.recipes.ursa.encode.receipts import Receipt, SourceRow, rows_of
from trainer.recipes.ursa.encode.request import EncodeRequest

# Enough parts to keep many ranks busy, each small enough to hold in memory and to lose.
_USUAL_PARTS, _FEWEST_ROWS, _MOST_ROWS = 256, 8, 1024
_MOST_THREADS = 16
# The most bytes of decoded clips that a rank queues for its encoder.
_MOST_BYTES_AHEAD = 2**31
# Ranks meet only before and after their shares, and one share may be all missing files.
_PATIENCE = timedelta(days=30)
_INTEGERS = pa.list_(pa.int32())

# A row's receipt, with its clips, or its stored cells, or the reason that it was skipped.
Outcome = tuple[Receipt, list[Clip] | dict[str, Any] | Skipped]


def encode_clips(request: EncodeRequest) -> None:
    world, folder = World.from_environment(request.device), EncodedFolder(request.output)
    model = locate_model(request.model, only=["vae/*", "tokenizer/*", SAMPLING_FILE])
    vae, sampling = DecoderFolder(model / "vae"), None
    if (model / SAMPLING_FILE).exists():
        sampling = read_config(SamplingRecord, model / SAMPLING_FILE)
    size = _clip_size(request, sampling, vae)
    options = TableOptions(**{f.name: getattr(request, f.name) for f in fields(TableOptions)})
    source, encoder = open_clips(request.source, options), vae.load_encoder(world.device)

    with world.connected(_PATIENCE), ExitStack() as held:
        world.on_leader(lambda: held.enter_context(folder.claimed()))
        stored = world.on_leader(folder.stored_record)
        record = _record(request, size, source, encoder_fingerprint(model, encoder), stored or {})
        if stored and stored["format_version"] == 1:
            is_same = stored["model"] == vae.fingerprint()
            added = {"verdict": record.verdict, "model": is_same and record.model}
            folder.check_same(record, stored | added)
            add_receipts(folder, stored, source, world)
        elif stored:
            folder.check_same(record, stored)
        parts = math.ceil(source.rows / record.rows_per_part)
        job, captions = _Job(folder, source, record, world), _CaptionLengths(model, sampling)
        current = job.current_parts(captions, is_begun=bool(stored))
        captions.report(world)
        outdated = world.on_leader(lambda: sorted(folder.numbers(parts) - current))
        job.check_loss(current, outdated)
        missing = [number for number in range(parts) if number not in current]
        if stored and (missing or not folder.is_finished):
            log.info(f"Resuming: {len(current):,} of {parts:,} parts are done.")
        if missing or outdated:
            world.on_leader(lambda: folder.begin(record, outdated))
            world.together(folder.check_shared)
            cores = (os.cpu_count() or 1) // world.ranks_per_node
            threads = request.threads or min(max(cores, 1), _MOST_THREADS)
            framing = replace(size, fps=record.fps or FPS, frame_stride=record.frame_stride)
            job.encode_share(missing, framing, encoder, threads)
            world.gather(None)
        world.on_leader(lambda: folder.finish(record, parts))


def _clip_size(
    request: EncodeRequest, sampling: SamplingRecord | None, vae: DecoderFolder
) -> Framing:
    frames, height, width = vae.native_size
    if sampling:
        frames, height, width = sampling.num_frames, sampling.height, sampling.width
    asked = request.frames or frames, request.height or height, request.width or width
    vae.check_size(*asked)
    frames, height, width = vae.config.size(vae.config.grid(*asked))
    return Framing(frames=frames, height=height, width=width)


def _record(
    request: EncodeRequest, size: Framing, source: ClipSource, model: str, stored: Mapping[str, Any]
) -> Record:
    fps, stride = request.fps, request.frame_stride
    if not (fps or stride):
        fps, stride = stored.get("fps"), stored.get("frame_stride")
    rows_per_part = min(max(source.rows // _USUAL_PARTS, _FEWEST_ROWS), _MOST_ROWS)
    if stored and stride and not request.frame_stride:
        log.info(f"Keeping --frame-stride {stride}, with which {request.output} was begun.")
    return Record(
        frames=size.frames,
        height=size.height,
        width=size.width,
        frame_stride=stride,
        fps=None if stride else fps or FPS,
        verdict=source.verdict_column,
        rows_per_part=stored.get("rows_per_part", rows_per_part),
        model=model,
    )


def encoder_fingerprint(model: Path, encoder: Encoder) -> str:
    """Return a digest of the encoder's settings and of every weight."""
    config = read_json(model / "vae/config.json")
    settings = sorted((key, config[key]) for key in config if not key.startswith("_"))
    digest = hashlib.sha256(ascii(settings).encode())
    for _, weight in sorted(encoder.state_dict().items()):
        digest.update(weight.cpu().numpy().tobytes())
    return digest.hexdigest()


class _CaptionLengths:
    """Counts the captions that are longer than the model's prompts, if it has a tokenizer."""

    def __init__(self, model: Path, sampling: SamplingRecord | None) -> None:
        folder = model / "tokenizer"
        self._tokenizer = PromptTokenizer(folder, sys.maxsize) if folder.is_dir() else None
        self._length = (sampling or SamplingRecord).max_prompt_length
        self._cut, self._waiting = 0, list[str]()

    def add(self, captions: Iterable[str | None]) -> None:
        self._waiting += filter(None, captions)
        if len(self._waiting) > 16 * _MOST_ROWS:  # Each count loads the tokenizer anew.
            self._count()

    def report(self, world: World) -> None:
        if cut := sum(world.together(self._count)):
            log.warning(
                f"Captions longer than the model's {self._length} tokens: {cut:,}. They are stored "
                "whole, and training cuts them unless its max_prompt_length is raised."
            )

    def _count(self) -> int:
        if self._tokenizer and self._waiting:
            self._cut += sum(self._tokenizer.are_cut(self._waiting, self._length))
        self._waiting.clear()
        return self._cut


@dataclass(frozen=True)
class _Job:
    """The passes over the source that the ranks share."""

    folder: EncodedFolder
    source: ClipSource
    record: Record
    world: World

    def current_parts(self, captions: _CaptionLengths, is_begun: bool) -> set[int]:
        """Check every row of the source, and return the numbers of the parts that need no work."""

        def check_share() -> list[int]:
            current = []
            with progress_if_slow("checking the source") as progress:
                for part in self._share():
                    captions.add(part.table["caption"].to_pylist())
                    if is_begun and self.folder.is_current(part):
                        current.append(part.number)
                    progress(part.rows.stop, self.source.rows)
            return current

        return set(itertools.chain(*self.world.together(check_share)))

    def check_loss(self, current: set[int], outdated: list[int]) -> None:
        """Refuse a source that lacks most of the folder's clips, as it is likely the wrong one."""
        folder, world = self.folder, self.world
        if not world.on_leader(lambda: bool(outdated or folder.stock())):
            return
        stock = world.each(lambda: folder.stock([*current, *outdated]))
        names = (row.name for part in self._share() for row in rows_of(part) if stock.has(row))
        kept = set[str]().union(*world.together(lambda: set(names)))
        stored = world.on_leader(lambda: len(stock))
        lost = f"{stored - len(kept):,} of its {stored:,} clips"
        if 2 * len(kept) < stored:
            raise folder.refusal(f"from other rows or files than the source has now, for {lost}")
        if len(kept) < stored:
            log.info(f"Updating {folder.path}: {lost} have changed or are no longer listed.")

    def encode_share(
        self, missing: list[int], framing: Framing, encoder: Encoder, threads: int
    ) -> None:
        source, record, world = self.source, self.record, self.world
        fps = record.fps
        pace = f"at {fps:g} a second" if fps else f"at a stride of {record.frame_stride}"
        log.info(
            f"Encoding {source.rows:,} rows at {record.height}×{record.width} on {world.size} × "
            f"{world.device.type}: {record.frames} frames per video {pace}, and one per picture."
        )
        size, share = record.rows_per_part, set(missing[world.rank :: world.size])
        rows = sum(min(size, source.rows - number * size) for number in share)
        row_bytes = 3 * record.frames * record.height * record.width * len(source.code_columns)
        ahead, stock = min(2 * threads, _MOST_BYTES_AHEAD // row_bytes), self.folder.reusable()
        read = _read_ahead(
            source.parts(size, share), lambda row: _read_row(row, framing, stock), threads, ahead
        )
        title = "encoding" if world.size == 1 else "rank 0's share"
        with closing(read), progress_bar(title, rows) as advance:
            for part, started in itertools.groupby(read, key=lambda row: row[0]):
                outcomes = (outcome.result() for _, outcome in started)
                encoded = _encode_part(part, source, outcomes, encoder, advance)
                self.folder.write_part(part, *encoded)

    def _share(self) -> Iterable[Part]:
        return self.source.share(self.record.rows_per_part, self.world.rank, self.world.size)


def _read_ahead(
    parts: Iterable[Part], read: Callable[[SourceRow], Outcome], threads: int, ahead: int
) -> Generator[tuple[Part, Future[Outcome]], None, None]:
    """Yield a future for each row in order, while at most `ahead` more are being read."""
    pool, started = ThreadPoolExecutor(threads), deque[tuple[Part, Future[Outcome]]]()
    try:
        for part in parts:
            for row in rows_of(part):
                started.append((part, pool.submit(read, row)))
                if len(started) > ahead:
                    yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_row(row: SourceRow, framing: Framing, stock: Stock) -> Outcome:
    if stored := stock.take(row):
        return stored
    receipt, clips = row.receipt(), _clips_of(row, framing)
    may_pass = isinstance(clips, Skipped) and clips.cause in ("missing", "unreadable")
    if may_pass or row.stamp() != receipt.stamp:  # An empty receipt makes a rerun try again.
        receipt = receipt._replace(stamp="", content="")
    return receipt, clips


def _clips_of(row: SourceRow, framing: Framing) -> list[Clip] | Skipped:
    pair, media = f"pair {row.number + 1}", row.media
    if not media:
        return Skipped(pair, "tied", f"no clip of {row.caption!r:.60} is the better")
    if row.caption is None:
        return Skipped(str(media[0].path), "uncaptioned", "it has no caption")
    try:
        clips = [_read_medium(medium, pair, framing) for medium in media]
    except UnusableError as error:
        return Skipped(str(error.path), error.cause, error.why)
    if len(clips[0]) != len(clips[-1]):
        return Skipped(str(media[0].path), "unlike", "a picture and a video cannot be a pair")
    return clips


def _read_medium(medium: Medium, pair: str, framing: Framing) -> Clip:
    if medium.content is None:
        return read_clip(medium.path, framing, medium.span)
    with tempfile.NamedTemporaryFile() as file:
        file.write(medium.content)
        file.flush()
        try:
            return read_clip(Path(file.name), framing)
        except UnusableError as error:
            raise UnusableError(Path(f"{medium.path} of {pair}"), error.cause, error.why) from None


def _encode_part(
    part: Part,
    source: ClipSource,
    outcomes: Iterable[Outcome],
    encoder: Encoder,
    advance: Callable[..., None],
) -> tuple[pa.Table, list[Receipt], list[tuple[Receipt, Skipped]]]:
    kept, encoded, skipped = [], [], []
    columns: dict[str, list[Any]] = {name: [] for name in (*source.code_columns, "shape")}
    for row, (receipt, outcome) in enumerate(outcomes):
        if isinstance(outcome, Skipped):
            skipped.append((receipt, outcome))
        else:
            kept.append(row)
            encoded.append(receipt)
            cells = outcome if isinstance(outcome, dict) else _codes(outcome, source, encoder)
            for name, column in columns.items():
                column.append(np.asarray(cells[name], np.int32))
        is_last = row + 1 == len(part.media)
        advance(f"{len(skipped)} of the last {row + 1} skipped" if is_last and skipped else "")
    table = part.table.take(pa.array(kept, pa.int64()))
    for name, column in columns.items():
        table = table.append_column(name, pa.array(column, _INTEGERS))
    return table, encoded, skipped


def _codes(clips: list[Clip], source: ClipSource, encoder: Encoder) -> dict[str, Any]:
    """Encode one clip at a time, so that its codes cannot depend on its neighbours."""
    try:
        grids = [encoder.codes(clip).cpu().numpy() for clip in clips]
    except torch.OutOfMemoryError:
        raise UserError(
            "The encoder is out of memory. Lower --frames, --height or --width."
        ) from None
    cells = zip(source.code_columns, (grid.ravel() for grid in grids), strict=True)
    return dict(cells, shape=grids[0].shape)
