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
        try:
            return not self.source or self.source.stat().st_ctime > self.files[-1].stat().st_mtime
        except OSError:
            return True

    def remove(self) -> None:
        with suppress(OSError):  # In a shared cache, the files may be someone else's.
            for path in self.files:
                path.unlink(missing_ok=True)
            self.files[0].parent.rmdir()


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
                yield Index(version, files, _source_in(files[-1]))


def _source_in(mark: Path) -> Path | None:
    with suppress(OSError):
        if _MARK.fullmatch(mark.name) and (content := mark.read_bytes()):
            return Path(os.fsdecode(content))
    return None
