"""What the engine has put in a cache's `indexes/`, by the names that its `cache.rs` gives."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

_VERSION = re.compile("[0-9a-f]{16}")
_MARK = re.compile(r"[0-9a-f]{16}\.[0-9a-f]{16}")


@dataclass(frozen=True)
class Index:
    """The files that were made from one version of one source file."""

    version: int
    #: The marks come last, so that a removal that is cut short can be finished.
    files: list[Path]
    #: None if its mark does not say, or is someone else's.
    source: Path | None

    def is_outdated(self) -> bool:
        """Whether its source has gone, or has changed since it was marked."""
        return has_changed([self.source] if self.source else [], self.files[-1])

    def remove(self) -> None:
        with suppress(OSError):  # In a shared cache, the files may be someone else's.
            for path in self.files:
                path.unlink(missing_ok=True)
            self.files[0].parent.rmdir()


def has_changed(sources: list[Path], mark: Path) -> bool:
    """Whether the sources are unknown, or one has gone or changed since `mark` was written."""
    try:
        return not sources or max(path.stat().st_ctime for path in sources) > mark.stat().st_mtime
    except OSError:
        return True


def sources_in(mark: Path) -> list[Path]:
    """The paths in a mark, which has a null character between each two."""
    with suppress(OSError):
        return [Path(os.fsdecode(name)) for name in mark.read_bytes().split(b"\0") if name]
    return []


def version_in(name: str) -> int:
    """The number under which a lease claims the file or folder of this name; 0 if there is none."""
    found = _VERSION.match(name)
    return int(found[0], 16) if found else 0


def indexes(cache_dir: Path) -> Iterator[Index]:
    for folder in sorted(cache_dir.glob("indexes/*/*/")):
        paths = sorted(folder.glob("*"))
        for version, group in groupby(paths, lambda path: version_in(path.name)):
            if version:
                files = sorted(group, key=lambda path: bool(_MARK.fullmatch(path.name)))
                sources = sources_in(files[-1]) if _MARK.fullmatch(files[-1].name) else []
                yield Index(version, files, sources[0] if sources else None)
