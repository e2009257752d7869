"""What each encoded row was made from, so that a rerun encodes only the rows that changed."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainer.data.clips import Medium, Part
from trainer.data.encoded_record import file_digest
from trainer.io.files import change_stamp, repr_digest


class Receipt(NamedTuple):
    """Digests of a row. The last two are empty if a file could not be read."""

    name: str
    caption: str
    stamp: str
    content: str


@dataclass(frozen=True)
class SourceRow:
    number: int
    caption: str | None
    media: tuple[Medium, ...]

    @functools.cached_property
    def name(self) -> str:
        """A digest of the row's files and spans as the source lists them, so that it may move."""
        return repr_digest([(one.name, [*map(str, one.span or ())]) for one in self.media])

    @property
    def caption_digest(self) -> str:
        return repr_digest(self.caption)

    def receipt(self) -> Receipt:
        return Receipt(self.name, self.caption_digest, self.stamp(), self._content())

    def matches(self, receipt: Receipt) -> bool:
        """Return whether what was made for a receipt of this row's name still stands."""
        stamp = self.stamp()
        if stamp and stamp == receipt.stamp:
            return True
        if content := self._content():
            return content == receipt.content
        # Codes outlive their file, which may be deleted or on a lost mount.
        return receipt.caption == self.caption_digest

    def stamp(self) -> str:
        """Return a digest of the files' sizes and dates. While it holds, they need no reading."""
        try:
            return repr_digest([_stamp(path) for path in self._files])
        except (OSError, ValueError):
            return ""

    def _content(self) -> str:
        try:
            return repr_digest([_content(path, _stamp(path)) for path in self._files])
        except (OSError, ValueError):
            return ""

    @property
    def _files(self) -> list[Path]:
        return [medium.path for medium in self.media if medium.content is None]


def rows_of(part: Part) -> list[SourceRow]:
    return list(map(SourceRow, part.rows, part.table["caption"].to_pylist(), part.media))


def part_digest(part: Part) -> str:
    """Return a digest of the part's columns, cells, and names of files."""
    columns = [(field.name, str(field.type)) for field in part.table.schema]
    return repr_digest((columns, part.table.to_pylist(), [row.name for row in rows_of(part)]))


def _stamp(path: Path) -> tuple[int, ...]:
    if not path.is_file():  # Reading a pipe or a device might never end.
        raise FileNotFoundError(path)
    return change_stamp(path)


@functools.lru_cache(4096)
def _content(path: Path, stamp: tuple[int, ...]) -> str:
    """Read a long video once for all of its spans."""
    return file_digest(path)
