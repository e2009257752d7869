"""Manage the output folder of `data encode`, which is hidden until every part is written."""

import functools
import json
import threading
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.clips import Part
from trainer.data.encoded_record import (
    RECORD,
    SKIPPED,
    Record,
    digest_if_there,
    file_digest,
    read_record,
)
from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import (
    atomically,
    change_stamp,
    draft_of,
    flush,
    read_json,
    remove,
    require_unused,
    write_text,
)
from trainer.io.locks import lock_or_create
from trainer.io.terminal import log
from trainer.recipes.ursa.encode.receipts import Receipt, SourceRow, part_digest, rows_of
from trainer.runs import migrations

_RECEIPTS = "_receipts"
# Outdated parts wait in the first until the rows that still stand are taken from them. Those that
# the source no longer gives then go to the second, since it may give them again.
_EARLIER, _UNLISTED = ".earlier", ".unlisted"
_LOCK = ".lock"
# To take one row from a part, its whole group must be read.
_GROUP_BYTES = 2**23
_NAMED_PER_CAUSE = 10


class Skipped(NamedTuple):
    path: str
    cause: str
    why: str


@dataclass(frozen=True, kw_only=True)
class PartReceipts:
    """A part's receipts. They are written first, and the part counts only if it matches them."""

    # Digests of the source's rows, and of the parquet file. A part without rows has no file.
    source: str
    file: str | None
    # In the file's order.
    encoded: list[Receipt]
    skipped: list[tuple[Receipt, Skipped]]

    @classmethod
    def read(cls, path: Path) -> "PartReceipts | None":
        """Return None if the file is missing or damaged."""
        with suppress(UserError, KeyError, TypeError, ValueError):
            stored = read_json(path)
            return cls(
                source=stored["source"],
                file=stored["file"],
                encoded=[Receipt(*row) for row in stored["encoded"]],
                skipped=[(Receipt(*row), Skipped(*why)) for row, why in stored["skipped"]],
            )
        return None

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(vars(self)))


class Stock:
    """An index of rows that were encoded before, for reuse wherever the source has them now."""

    def __init__(self, parts: Iterable[tuple[Path, PartReceipts]]) -> None:
        self._rows: dict[str, list[tuple[Receipt, Path, str | None, int]]] = {}
        for path, part in parts:
            for index, receipt in enumerate(part.encoded):
                self._rows.setdefault(receipt.name, []).append((receipt, path, part.file, index))
        self._digest = functools.cache(digest_if_there)
        self._group = functools.lru_cache(4)(_read_group)
        self._reading = threading.Lock()  # Neighbouring rows would all read the same group.

    def __len__(self) -> int:
        return len(self._rows)

    def has(self, row: SourceRow) -> bool:
        return any(self._standing(row))

    def take(self, row: SourceRow) -> tuple[Receipt, dict[str, Any]] | None:
        """Return the row's receipt and stored cells, unless its files or its part have changed."""
        for receipt, path, digest, index in self._standing(row):
            with self._reading:
                if self._digest(path) == digest:
                    number, index = divmod(index, pq.read_metadata(path).row_group(0).num_rows)
                    [cells] = self._group(path, number).slice(index, 1).to_pylist()
                    return receipt._replace(caption=row.caption_digest), cells
        return None

    def _standing(self, row: SourceRow) -> Iterator[tuple[Receipt, Path, str | None, int]]:
        namesakes = self._rows.get(row.name, ()) if row.caption is not None else ()
        return (stored for stored in namesakes if row.matches(stored[0]))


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
        return (self.path / RECORD).exists()

    @property
    def place(self) -> Path:
        """Return the folder that holds the parts now: the final one, or the hidden one."""
        return self.path if self.is_finished else self.draft

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other commands. Afterwards, remove it if it is empty."""
        with ExitStack() as held:
            with explaining_os_errors(f"{self.place} cannot be written"):
                self.place.mkdir(parents=True, exist_ok=True)
                if not lock_or_create(self.place / _LOCK, held):
                    raise UserError(f"Another command is writing {self.path}.")
            try:
                yield
            finally:
                with suppress(OSError):
                    (self.place / _LOCK).unlink(missing_ok=True)
                    self.draft.rmdir()

    def stored_record(self) -> dict[str, Any] | None:
        """Return the folder's record, or None if nothing has been encoded yet."""
        if not (self.is_finished or any(self.draft.glob("**/*.parquet"))):
            return None
        stored = read_record(self.place)
        if stored["format_version"] > 1 and not (self.place / _RECEIPTS).is_dir():
            advice = "Put it back, or choose another --output."
            raise UserError(f"{self.place} lacks {_RECEIPTS}, which says what it holds. {advice}")
        return stored

    def check_same(self, record: Record, stored: Mapping[str, Any]) -> None:
        for name, value in asdict(record).items():
            if (before := stored.get(name)) == value:
                continue
            if name == "model":
                origin = "with another model's encoder"
            elif name == "verdict":
                origin = f"as pairs by {before}" if before else "as single clips"
            elif before is None or value is None:
                stride = stored["frame_stride"]
                origin = (
                    f"with --frame-stride {stride}" if stride else f"at --fps {stored['fps']:g}"
                )
            else:
                origin = f"with --{name.replace('_', '-')} {before}, not {value}"
            raise self.refusal(origin)

    def refusal(self, origin: str) -> UserError:
        advice = "Choose another --output, or remove it."
        return UserError(f"{self.place} was encoded {origin}. {advice}")

    def is_current(self, part: Part) -> bool:
        """Return whether a part is stored intact, and matches its source rows."""
        stored = PartReceipts.read(self.receipts_file(part.number))
        if stored is None or stored.source != part_digest(part):
            return False
        rows = {row.name: row for row in rows_of(part)}
        receipts = [*stored.encoded, *(receipt for receipt, _ in stored.skipped)]
        return (
            stored.file == digest_if_there(self.file(part.number))
            and len(receipts) == len(part.rows)
            and all(one.name in rows and rows[one.name].matches(one) for one in receipts)
        )

    def numbers(self, parts: int) -> set[int]:
        """Return the stored parts' numbers. Beyond `parts`, only those with receipts count."""
        files = self.place.glob(f"{_RECEIPTS}/part-*.json")
        digits = (file.stem.removeprefix("part-") for file in files)
        receipted = {int(number) for number in digits if number.isdecimal()}
        return receipted | {number for number in range(parts) if self.file(number).exists()}

    def stock(self, numbers: Iterable[int] = ()) -> Stock:
        """Return the rows of the outdated parts, and of those with these numbers."""
        files = ((self.file(number), self.receipts_file(number)) for number in numbers)
        parts = [(file, part) for file, path in files if (part := PartReceipts.read(path))]
        return Stock(self._set_aside(_EARLIER) + parts)

    def reusable(self) -> Stock:
        """Return the stored rows that are in no part."""
        return Stock(self._set_aside(_EARLIER) + self._set_aside(_UNLISTED))

    def _set_aside(self, name: str) -> list[tuple[Path, PartReceipts]]:
        paths = sorted((self.place / name).glob("[!.]*.json"))
        parts = ((path.with_suffix(".parquet"), PartReceipts.read(path)) for path in paths)
        return [(file, part) for file, part in parts if part]

    def begin(self, record: Record, outdated: Iterable[int]) -> None:
        """Hide the folder if it was finished, and set the outdated parts aside."""
        with self._changing():
            if self.is_finished:
                self.path.rename(self.draft)
            (self.draft / _RECEIPTS).mkdir(exist_ok=True)
            migrations.ENCODED_FOLDER.write(self.draft / RECORD, asdict(record))
            for number in outdated:
                file, receipts = self.file(number), self.receipts_file(number)
                if (part := PartReceipts.read(receipts)) and part.file and file.exists():
                    part.write(self.draft / _EARLIER / f"{part.file}.json")
                    file.replace(self.draft / _EARLIER / f"{part.file}.parquet")
                remove(file)
                remove(receipts)

    def check_shared(self) -> None:
        if not (self.draft / RECORD).exists():
            raise UserError(f"Not every rank sees {self.draft}. Give an --output that all share.")

    def write_part(
        self,
        part: Part,
        table: pa.Table,
        encoded: list[Receipt],
        skipped: list[tuple[Receipt, Skipped]],
    ) -> None:
        receipts = PartReceipts(
            source=part_digest(part), file=None, encoded=encoded, skipped=skipped
        )
        _write(table, self.file(part.number), receipts, self.receipts_file(part.number))

    def finish(self, record: Record, parts: int) -> None:
        """List the parts in the record, report what was skipped, and give the folder its name."""
        rows, causes, files, listed = 0, Counter[str](), {}, set[str]()
        with atomically(self.place / SKIPPED) as listing, listing.open("w") as lines:
            for number in range(parts):
                path, part = self.file(number), PartReceipts.read(self.receipts_file(number))
                if part is None or (part.file and not path.exists()):
                    raise UserError(f"{path} has gone. Give the same command again.")
                rows += len(part.encoded)
                listed.update(receipt.name for receipt in part.encoded)
                if part.file:
                    files[path.name] = {"digest": part.file, "stamp": change_stamp(path)}
                for _, file in part.skipped:
                    print(json.dumps(file._asdict()), file=lines)
                    causes[file.cause] += 1
                    if causes[file.cause] <= _NAMED_PER_CAUSE:
                        log.warning(f"{file.path}: {file.why}.")
        counts = ", ".join(f"{count:,} {cause}" for cause, count in sorted(causes.items()))
        if not rows:
            for name in (RECORD, SKIPPED, _RECEIPTS):
                remove(self.draft / name)
            raise UserError(f"No file could be encoded: {counts}.")
        migrations.ENCODED_FOLDER.write(self.place / RECORD, {**asdict(record), "parts": files})
        if self.is_finished:
            log.info(f"{self.path} is complete already, with {rows:,} rows.")
        else:
            with self._changing():
                self._keep_unlisted(listed)
                for leftover in [self.draft / _EARLIER, *self.draft.rglob(".part-*.partial")]:
                    remove(leftover)
                self.draft.rename(self.path)
                flush(self.path.parent)
            log.info(f"Wrote {rows:,} rows to {self.path}")
        if unlisted := sum(len(part.encoded) for _, part in self._set_aside(_UNLISTED)):
            log.info(
                f"{self.path / _UNLISTED} keeps {unlisted:,} clips that the source no longer "
                "gives, in case they return. Training ignores it, and you may delete it."
            )
        if counts:
            log.info(
                f"Skipped {counts}; {self.path / SKIPPED} names them all. "
                "Once they are mended, the same command adds them."
            )

    def _keep_unlisted(self, listed: Container[str]) -> None:
        """Keep the set-aside rows that are in no part, and delete the others."""
        for file, part in self._set_aside(_UNLISTED) + self._set_aside(_EARLIER):
            rows = [row for row, receipt in enumerate(part.encoded) if receipt.name not in listed]
            kept = self.draft / _UNLISTED / file.name
            if file == kept and len(rows) == len(part.encoded):
                continue
            if rows and digest_if_there(file) == part.file:
                receipts = replace(part, encoded=[part.encoded[row] for row in rows], skipped=[])
                table = pq.ParquetFile(file).read().take(rows)
                _write(table, kept, receipts, kept.with_suffix(".json"))
            else:
                remove(file)
                remove(file.with_suffix(".json"))
        with suppress(OSError):
            (self.draft / _UNLISTED).rmdir()

    def file(self, number: int) -> Path:
        return self.place / f"part-{number:06d}.parquet"

    def receipts_file(self, number: int) -> Path:
        return self.place / _RECEIPTS / f"part-{number:06d}.json"

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{error.filename} cannot be changed: {error.strerror}.") from None


def _write(table: pa.Table, file: Path, receipts: PartReceipts, receipts_file: Path) -> None:
    with ExitStack() as written:
        if table:
            draft = written.enter_context(atomically(file))
            group = max(_GROUP_BYTES * len(table) // table.nbytes, 1)
            pq.write_table(table, draft, compression="zstd", row_group_size=group)
            receipts = replace(receipts, file=file_digest(draft))
        receipts.write(receipts_file)


def _read_group(path: Path, number: int) -> pa.Table:
    return pq.ParquetFile(path).read_row_group(number)
