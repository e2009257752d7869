"""`data encode`: from captioned videos and pictures to the parquet that URSA trains on.

The source is cut into parts by its length alone, so the result is the same on any number of
ranks, and a rerun writes only the parts that are missing.
"""

import hashlib
import itertools
import math
import os
import tempfile
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import pyarrow as pa

from trainer.data.clips import ClipSource, Medium, Part, TableOptions, open_clips
from trainer.engine.world import World
from trainer.io.footage import Framing, UnusableError, read_clip
from trainer.io.hub import locate_model
from trainer.io.media import Clip
from trainer.models.config_file import read_config
from trainer.models.ursa.checkpoint import SAMPLING_FILE, SamplingRecord
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.blocks import Encoder
from trainer.recipes.denoise.encoded_folder import EncodedFolder, Record, Skipped
from trainer.terminal import log, progress_bar, progress_if_slow

# Enough parts to keep many ranks busy, each small enough to hold in memory and to lose.
_USUAL_PARTS, _FEWEST_ROWS, _MOST_ROWS = 256, 8, 1024
_MOST_THREADS = 16
# Ranks meet only before and after their shares, and one share may be all missing files.
_PATIENCE = timedelta(days=30)
_INTEGERS = pa.list_(pa.int32())

# A row's clips, one per column of codes, or why it has none.
Outcome = list[Clip] | Skipped


@dataclass(frozen=True, kw_only=True)
class EncodeRequest:
    source: str
    model: str
    output: Path
    # By default, the model's own.
    frames: int | None
    height: int | None
    width: int | None
    frame_stride: int
    table: TableOptions
    threads: int | None
    device: str


def encode_clips(request: EncodeRequest) -> None:
    world, folder = World.from_environment(request.device), EncodedFolder(request.output)
    source = open_clips(request.source, request.table)
    model = locate_model(request.model, only=["vae/*", SAMPLING_FILE])
    vae = DecoderFolder(model / "vae")
    framing, encoder = _framing(request, model, vae), vae.load_encoder(world.device)
    size = min(max(source.rows // _USUAL_PARTS, _FEWEST_ROWS), _MOST_ROWS)
    parts = math.ceil(source.rows / size)

    with world.connected(_PATIENCE), ExitStack() as held:
        listed = _fingerprint(source, size, parts, world)
        record = Record(
            **asdict(framing), rows_per_part=size, model=vae.fingerprint(), source=listed
        )
        if world.on_leader(lambda: folder.is_finished):
            world.on_leader(lambda: folder.check_finished(record))
            log.info(f"{folder.path} is complete already.")
            return
        world.on_leader(lambda: held.enter_context(folder.claimed()))
        missing = world.on_leader(lambda: folder.begin(record, parts))
        world.together(folder.check_shared)
        log.info(
            f"Encoding {source.rows:,} rows at {framing.height}×{framing.width} on {world.size} × "
            f"{world.device.type}: {framing.frames} frames per video, one per picture."
        )
        share = set(missing[world.rank :: world.size])
        rows = sum(min(size, source.rows - number * size) for number in share)
        threads = request.threads or _default_threads(world)
        with (
            closing(_read_ahead(source.parts(size, share), framing, threads)) as read,
            progress_bar("encoding" if world.size == 1 else "rank 0's share", rows) as advance,
        ):
            for part, outcomes in itertools.groupby(read, key=lambda row: row[0]):
                clips = (outcome.result() for _, outcome in outcomes)
                folder.write_part(part.number, *_encode_part(part, source, clips, encoder, advance))
        world.gather(None)
        world.on_leader(lambda: folder.finish(parts))


def _framing(request: EncodeRequest, model: Path, vae: DecoderFolder) -> Framing:
    frames, height, width = vae.native_size
    if (model / SAMPLING_FILE).exists():
        recorded = read_config(SamplingRecord, model / SAMPLING_FILE)
        frames, height, width = recorded.num_frames, recorded.height, recorded.width
    asked = request.frames or frames, request.height or height, request.width or width
    vae.check_size(*asked)
    frames, height, width = vae.config.size(vae.config.grid(*asked))
    return Framing(frames=frames, height=height, width=width, frame_stride=request.frame_stride)


def _fingerprint(source: ClipSource, size: int, parts: int, world: World) -> str:
    """Of all cells, spans and file sizes. This also checks every row before any is encoded."""

    def digest_share() -> dict[int, bytes]:
        digests = {}
        with progress_if_slow("checking the source") as progress:
            for part in source.parts(size, range(world.rank, parts, world.size)):
                files = [_summary(medium) for media in part.media for medium in media]
                verdict = [source.verdict_column] if source.verdict_column else []
                content = ascii((part.table.to_pylist(), files, *verdict))
                digests[part.number] = hashlib.sha256(content.encode()).digest()
                progress(part.number, parts)
        return digests

    digests = sorted(pair for share in world.together(digest_share) for pair in share.items())
    return hashlib.sha256(b"".join(digest for _, digest in digests)).hexdigest()


def _summary(medium: Medium) -> tuple[int | None, list[float]]:
    """Without the file's place or date, so that a source may be moved."""
    if medium.content is not None:
        return zlib.crc32(medium.content), []
    size = medium.path.stat().st_size if os.path.isfile(medium.path) else None  # noqa: PTH113
    return size, [float(time) for time in medium.span or ()]


def _default_threads(world: World) -> int:
    return min(max((os.cpu_count() or 1) // world.ranks_per_node, 1), _MOST_THREADS)


def _read_ahead(
    parts: Iterable[Part], framing: Framing, threads: int
) -> Generator[tuple[Part, Future[Outcome]], None, None]:
    """Each row in order, with the reading of at most two more per thread under way."""
    pool, started = ThreadPoolExecutor(threads), deque[tuple[Part, Future[Outcome]]]()
    try:
        for part in parts:
            for row in zip(part.rows, part.table["caption"].to_pylist(), part.media, strict=True):
                started.append((part, pool.submit(_read_row, *row, framing)))
                if len(started) > 2 * threads:
                    yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_row(
    row: int, caption: str | None, media: tuple[Medium, ...], framing: Framing
) -> Outcome:
    pair = f"pair {row + 1}"
    if not media:
        return Skipped(pair, "tied", f"no clip of {caption!r:.60} is the better")
    if caption is None:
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
    with tempfile.NamedTemporaryFile(suffix=".jpg") as file:  # Any picture's suffix would do.
        file.write(medium.content)
        file.flush()
        try:
            return read_clip(Path(file.name), framing)
        except UnusableError as error:
            why = error.why.replace(f" {file.name!r}", "")
            raise UnusableError(Path(f"{medium.path} of {pair}"), error.cause, why) from None


def _encode_part(
    part: Part,
    source: ClipSource,
    outcomes: Iterable[Outcome],
    encoder: Encoder,
    advance: Callable[..., None],
) -> tuple[pa.Table, list[Skipped]]:
    """One clip at a time, so that its codes cannot depend on its neighbours."""
    kept, grids, skipped = [], [], []
    for row, outcome in enumerate(outcomes):
        if isinstance(outcome, Skipped):
            skipped.append(outcome)
        else:
            kept.append(row)
            grids.append([encoder.codes(clip).int().cpu().numpy() for clip in outcome])
        is_last = row + 1 == len(part.media)
        advance(f"{len(skipped)} of the last {row + 1} skipped" if is_last and skipped else "")
    table = part.table.take(pa.array(kept, pa.int64()))
    for index, name in enumerate(source.code_columns):
        table = table.append_column(name, pa.array([g[index].ravel() for g in grids], _INTEGERS))
    return table.append_column("shape", pa.array([g[0].shape for g in grids], _INTEGERS)), skipped
