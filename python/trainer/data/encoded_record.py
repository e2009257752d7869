"""Read an encoded folder's record, and check before training that the folder is complete."""

import os
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from trainer.data.memo import remembered
from trainer.data.tokenstream_private import file_sha256
from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import change_stamp, read_json, read_text
from trainer.runs import migrations

# Readers of a folder of parquet pass over names that begin with an underscore.
RECORD, SKIPPED = "_encoding.json", "_skipped.log"


@dataclass(frozen=True, kw_only=True)
class Record:
    """The settings that all of a folder's parts share."""

    frames: int
    height: int
    width: int
    # One of these two is None.
    frame_stride: int | None
    fps: float | None
    # For pairs, the column that says which side wins.
    verdict: str | None
    rows_per_part: int
    # A fingerprint of the encoder.
    model: str


def read_record(folder: Path) -> dict[str, Any]:
    stored = read_json(folder / RECORD)
    size = stored.get("rows_per_part")
    migrations.ENCODED_FOLDER.check(stored, folder / RECORD)
    names = {field.name for field in fields(Record)} - {"fps", "verdict"}
    if not (stored.keys() >= names and isinstance(size, int) and size > 0):
        raise UserError(f"{folder / RECORD} is damaged.")
    return stored


def require_complete(source: Any, cache_dir: str | None = None) -> None:
    """Raise if a data source includes an encoded folder with a missing or damaged part.

    The source is a folder, a glob within one, or a list or mixture of those. Others pass.
    """
    if isinstance(source, dict | list | tuple):
        for each in source:
            require_complete(each, cache_dir)
        return
    for name in {str(source), *map(str.strip, str(source).split(","))}:
        path = Path(os.path.expanduser(name))  # noqa: PTH111
        folder = path.parent if "*" in path.name else path
        # Path.is_file would raise at a name that is too long.
        if os.path.isfile(folder / RECORD) and (flaw := _flaw(folder, cache_dir)):  # noqa: PTH113
            raise UserError(
                f"{folder} is incomplete: {flaw}. "
                "Give its `data encode` command again, which makes only what is lacking."
            )


def _flaw(folder: Path, cache_dir: str | None) -> str | None:
    stored = read_record(folder)
    if stored["format_version"] == 1 and (folder / SKIPPED).exists():
        return _flaw_in_format_1(folder, stored["rows_per_part"])
    if "parts" not in stored:
        return "its encoding was stopped"
    for name, part in stored["parts"].items():
        if not (path := folder / name).exists():
            return f"{name} is missing"
        if [*change_stamp(path)] != part["stamp"] and not _holds(path, part["digest"], cache_dir):
            return f"{name} is damaged"
    return None


def _holds(path: Path, digest: str, cache_dir: str | None) -> bool:
    """Return whether a part still has its digest. The answer is cached until the file changes."""
    key = ["part", str(path.resolve()), change_stamp(path), digest]
    return remembered(key, lambda: digest_if_there(path) == digest, cache_dir)


def _flaw_in_format_1(folder: Path, rows_per_part: int) -> str | None:
    """Find a gap by counting rows, since format 1 lists no parts. Lost last parts go unseen."""
    import pyarrow.parquet as pq

    counted, expected = len(read_text(folder / SKIPPED).splitlines()), 0
    for path in sorted(folder.glob("part-??????.parquet")):
        try:
            rows = pq.read_metadata(path).num_rows
        except (OSError, ValueError):
            return f"{path.name} is damaged"
        counted += rows
        expected = int(path.stem.removeprefix("part-")) * rows_per_part + rows
    return "a part is missing" if counted < expected else None


def digest_if_there(path: Path) -> str | None:
    with explaining_os_errors(f"{path} cannot be read"), suppress(FileNotFoundError):
        return file_digest(path)
    return None


def file_digest(path: Path) -> str:
    return file_sha256(path)[:32]
