"""The folder that `data encode` fills. It is hidden until every part is there."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from trainer.errors import UserError
from trainer.io.files import (
    atomically,
    draft_of,
    flush,
    read_json,
    remove,
    require_unused,
    write_json,
)
from trainer.terminal import log

# Readers of a folder of parquet pass over names that begin with an underscore.
_RECORD, _SKIPPED = "_encoding.json", "_skipped.log"
_FORMAT = 1
# Each part lists the files that it lacks in its own metadata, so the two cannot disagree.
_SKIPPED_KEY = b"skipped"
_NAMED_PER_CAUSE = 10


@dataclass(frozen=True, kw_only=True)
class Record:
    """All that decides the folder's content."""

    frames: int
    height: int
    width: int
    frame_stride: int
    rows_per_part: int
    # Fingerprints.
    model: str
    source: str


class Skipped(NamedTuple):
    path: str
    cause: str
    why: str


class EncodedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        if self.path.is_mount():
            raise UserError(f"{self.path} is a mount point. Give a folder in it as --output.")
        self.draft = draft_of(self.path)
        if not self.is_finished:
            require_unused(self.path)

    @property
    def is_finished(self) -> bool:
        return (self.path / _RECORD).exists()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with ExitStack() as held:
            try:
                self.draft.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.draft / ".lock", blocking=False))
            except Timeout:
                raise UserError(f"Another command is writing {self.path}.") from None
            except OSError as error:
                raise UserError(f"{self.draft} cannot be written: {error.strerror}.") from None
            yield

    def check_finished(self, record: Record) -> None:
        _check_same(self.path, record)

    def begin(self, record: Record, parts: int) -> list[int]:
        """Start or resume, and say which parts are still to be written."""
        missing = [number for number in range(parts) if not self._part(number).exists()]
        if any(self.draft.glob("part-*")):
            _check_same(self.draft, record)
            log.info(f"Resuming: {parts - len(missing):,} of {parts:,} parts are done.")
        else:
            write_json(self.draft / _RECORD, {"format_version": _FORMAT, **asdict(record)})
        return missing

    def check_shared(self) -> None:
        if not (self.draft / _RECORD).exists():
            raise UserError(f"Not every rank sees {self.draft}. Give an --output that all share.")

    def write_part(self, number: int, table: pa.Table, skipped: Sequence[Skipped]) -> None:
        table = table.replace_schema_metadata({_SKIPPED_KEY: json.dumps(skipped)})
        with atomically(self._part(number)) as draft:
            pq.write_table(table, draft, compression="zstd")

    def finish(self, parts: int) -> None:
        """Report what was skipped, and give the folder its name."""
        rows, causes, empty = 0, Counter[str](), []
        with atomically(self.draft / _SKIPPED) as listing, listing.open("w") as lines:
            for path in map(self._part, range(parts)):
                footer = pq.read_metadata(path)
                rows += footer.num_rows
                empty += [] if footer.num_rows else [path]
                for file in map(Skipped._make, json.loads(footer.metadata[_SKIPPED_KEY])):
                    print(json.dumps(file._asdict()), file=lines)
                    causes[file.cause] += 1
                    if causes[file.cause] <= _NAMED_PER_CAUSE:
                        log.warning(f"{file.path}: {file.why}.")
        counts = ", ".join(f"{count:,} {cause}" for cause, count in sorted(causes.items()))
        if not rows:
            remove(self.draft)
            raise UserError(f"No file could be encoded: {counts}.")
        try:
            for path in [*empty, self.draft / ".lock"]:
                remove(path)
            self.draft.rename(self.path)
            flush(self.path.parent)
        except OSError as error:
            raise UserError(f"{self.draft} cannot become {self.path}: {error.strerror}.") from None
        log.info(f"Wrote {rows:,} rows to {self.path}")
        if counts:
            log.info(f"Skipped {counts}; {self.path / _SKIPPED} names them all.")

    def _part(self, number: int) -> Path:
        return self.draft / f"part-{number:06d}.parquet"


def _check_same(folder: Path, record: Record) -> None:
    stored = read_json(folder / _RECORD)
    if stored.get("format_version") != _FORMAT:
        raise UserError(f"{folder} is from a newer release. Upgrade tokenstream-trainer.")
    for name, value in asdict(record).items():
        if stored.get(name) == value:
            continue
        if name in ("source", "rows_per_part"):
            origin = "from other rows, captions or files than the source has now"
        elif name == "model":
            origin = "with another model's encoder"
        else:
            origin = f"with --{name.replace('_', '-')} {stored.get(name)}, not {value}"
        raise UserError(f"{folder} was encoded {origin}. Choose another --output, or remove it.")
