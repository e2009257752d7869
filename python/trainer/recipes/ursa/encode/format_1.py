"""Upgrade an encoded folder of format 1, which has one digest for its whole source."""

import hashlib
import json
import os
import zlib
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.compute.world import World
from trainer.data.captioned_files import USUAL_SUFFIXES
from trainer.data.clips import ClipSource, Medium, Part
from trainer.data.encoded_record import SKIPPED, file_digest
from trainer.io.files import read_text
from trainer.io.terminal import log, progress_if_slow
from trainer.recipes.ursa.encode.folder import EncodedFolder, PartReceipts
from trainer.recipes.ursa.encode.receipts import part_digest, rows_of


def add_receipts(
    folder: EncodedFolder, stored: Mapping[str, Any], source: ClipSource, world: World
) -> None:
    """Check that the source is still the folder's, and write receipts for the parts there are."""
    source = world.each(lambda: _as_listed_then(source))

    def share() -> Iterable[Part]:
        return source.share(stored["rows_per_part"], world.rank, world.size)

    def digest(missing: Container[str]) -> str:
        shares = world.together(
            lambda: [(part.number, _digest(part, source, missing)) for part in share()]
        )
        digests = sorted(pair for own in shares for pair in own)
        return hashlib.sha256(b"".join(digest for _, digest in digests)).hexdigest()

    def write_share() -> None:
        with progress_if_slow("reading the encoded files") as progress:
            for part in share():
                _write_receipts(folder, part)
                progress(part.rows.stop, source.rows)

    # Files that it found missing may have come since.
    if stored["source"] not in map(digest, ((), world.on_leader(lambda: _missing_files(folder)))):
        raise folder.refusal(
            "from other rows, captions or files than the source has now, by release 0.1, "
            "which did not record which rows those were"
        )
    world.each(write_share)
    log.warning(
        f"{folder.place} was begun by release 0.1. The clips that it has keep that release's "
        "pixels, which differ for animations, colour profiles, and HDR, interlaced, transparent "
        "or untagged HD video. To encode them anew, choose another --output."
    )


def _as_listed_then(source: ClipSource) -> ClipSource:
    """List a folder as format 1 did: media by suffix alone, and no captions in kite.mp4.txt."""
    if source.folder is None:
        return source
    [table] = source.tables
    rows = [row for row in table.to_pylist() if row["path"].lower().endswith(USUAL_SUFFIXES)]
    for row in rows:
        if not (source.folder / row["path"]).with_suffix(".txt").is_file():
            row["caption"] = None
    return replace(source, rows=len(rows), tables=[pa.Table.from_pylist(rows, table.schema)])


def _digest(part: Part, source: ClipSource, missing: Container[str]) -> bytes:
    def summary(medium: Medium) -> tuple[int | None, list[float]]:
        if medium.content is not None:
            return zlib.crc32(medium.content), []
        is_there = os.path.isfile(medium.path) and str(medium.path) not in missing  # noqa: PTH113
        size = medium.path.stat().st_size if is_there else None
        return size, [float(time) for time in medium.span or ()]

    files = [summary(medium) for media in part.media for medium in media]
    verdict = [source.verdict_column] if source.verdict_column else []
    return hashlib.sha256(ascii((part.table.to_pylist(), files, *verdict)).encode()).digest()


def _missing_files(folder: EncodedFolder) -> set[str]:
    skipped = []
    if (listing := folder.place / SKIPPED).exists():
        with suppress(ValueError):
            skipped += [[*json.loads(line).values()] for line in read_text(listing).splitlines()]
    for path in folder.place.glob("part-*.parquet"):
        with suppress(OSError, ValueError, KeyError):
            skipped += json.loads(pq.read_metadata(path).metadata[b"skipped"])
    return {path for path, cause, _ in skipped if cause == "missing"}


def _write_receipts(folder: EncodedFolder, part: Part) -> None:
    """Write a part's receipts. Skipped rows and unreadable parts get none, so are tried again."""
    path = folder.file(part.number)
    try:
        kept = pq.ParquetFile(path).read().select(part.table.column_names).to_pylist()
    except (OSError, ValueError, KeyError):
        return
    by_cells = dict(zip(map(ascii, part.table.to_pylist()), rows_of(part), strict=True))
    if all(ascii(cells) in by_cells for cells in kept):
        encoded = [by_cells[ascii(cells)].receipt() for cells in kept]
        receipts = PartReceipts(
            source=part_digest(part), file=file_digest(path), encoded=encoded, skipped=[]
        )
        receipts.write(folder.receipts_file(part.number))
