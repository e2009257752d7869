"""Record what each encoded row was made from, so that a rerun encodes only changed rows."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainer.data.clips import Medium, Part
from trainer.data.encoded_record import file_digest
from trainer.io.files import change_stamp, repr_digest


class Receipt(NamedTuple):
    """Digests of a row's inputs. The last two are empty if a file could not be read."""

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
        """Hash the row's file names and spans as listed, so that the source may be moved."""
        return repr_digest([(one.name, [*map(str, one.span or ())]) for one in self.media])

    @property
    def caption_digest(self) -> str:
        return repr_digest(self.caption)

    def receipt(self) -> Receipt:
        return Receipt(self.name, self.caption_digest, self.stamp(), self._content())

    def matches(self, receipt: Receipt) -> bool:
        """Return whether the codes that were stored with `receipt` are still valid for this row."""
        stamp = self.stamp()
        if stamp and stamp == receipt.stamp:
            return True
        if content := self._content():
            return content == receipt.content
        # Codes outlive their file, which may be deleted or on a lost mount.
        return receipt.caption == self.caption_digest

    def stamp(self) -> str:
        """Hash the files' sizes and dates. While that is unchanged, they need not be read."""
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
    """Hash a file, cached so that a long video is read once for all of its spans."""
    return file_digest(path)
