"""From what a user writes as a source to a list of files."""

import glob
import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from tokenstream import _native
from tokenstream._errors import DataError, FileError, MissingFileError, SettingsError
from tokenstream._manifest import Manifest

PathLike: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = PathLike | Sequence[PathLike] | Mapping[Any, float]

_WEIGHT_UNITS = 2**32
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|readme.*"
    r"|(licen[cs]e|notice|copying|changelog|citation|requirements|(check|md5|sha\d*)sums?)"
    r"([-. ].*)?\.txt",
    re.IGNORECASE | re.DOTALL,
)


@dataclass
class Source:
    """The files behind one cursor of a stream."""

    label: str
    #: Its share of a mixture, in parts of 2³².
    weight: int
    files: list[Path] = field(default_factory=list)
    #: The prepared folders among them.
    manifests: dict[Path, Manifest] = field(default_factory=dict)
    #: The other folders that were searched.
    folders: list[Path] = field(default_factory=list)

    def add(self, source: Any) -> None:
        if isinstance(source, (list, tuple)):
            for item in source:
                self.add(item)
            return
        if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
            raise SettingsError(f"a source is a file, folder, glob or list of them, not {source!r}")
        name = os.fspath(source)
        path = Path(name).expanduser().absolute()
        if path.is_dir():
            self._add_folder(path)
        elif path.is_file():
            self.files.append(path)
        elif path.exists():
            raise FileError(f"{name} is a pipe or a device; shuffling needs a file")
        elif re.match(r"\w+://", name):
            raise MissingFileError(f"{name}: only local files can be read; download or mount it")
        elif "," in name:
            self.add([part.strip() for part in name.split(",") if part.strip()])
        else:
            self._add_glob(name)

    def _add_folder(self, folder: Path) -> None:
        if manifest := Manifest.find(folder):
            self.manifests[folder] = manifest
            self.files += manifest.paths(folder)
            return
        self.folders.append(folder)
        found = list(self._walk(folder, ()))
        if not found:
            kinds = "csv, tsv, txt, jsonl or parquet"
            raise MissingFileError(f"{folder} holds no {kinds} files; a glob can name others")
        for path in found:
            self.add(path)

    def _walk(self, folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        """The data files and prepared folders below `folder`."""
        if (real := folder.resolve()) in ancestors:
            return
        for path in sorted(folder.iterdir()):
            if _NOT_DATA.fullmatch(path.name):
                continue
            if not path.is_dir():
                yield from [path] if _is_data(path) else []
            elif Manifest.find(path):
                yield path
            else:
                yield from self._walk(path, (*ancestors, real))

    def _add_glob(self, pattern: str) -> None:
        # Path.glob cannot take an absolute pattern.
        expanded = Path(pattern).expanduser()
        names = glob.glob(str(expanded), recursive=True)  # noqa: PTH207
        if "**" in pattern:
            # As in a folder, a writer's `_temporary` holds no data, unless it is named.
            found = {name: set(Path(name).parts) - set(expanded.parts) for name in names}
            names = [name for name in names if not any(map(_NOT_DATA.fullmatch, found[name]))]
        paths = [Path(name) for name in sorted(names) if not _NOT_DATA.fullmatch(Path(name).name)]
        files = [path for path in paths if not path.is_dir()]
        # `**` lists a folder as well as its files.
        candidates = files if "**" in pattern else paths
        chosen = [path for path in candidates if path.is_dir() or _is_data(path)] or files
        if not chosen:
            is_glob = any(sign in pattern for sign in "*?[")
            cause = "no data file matches" if is_glob else "no such file or folder"
            raise MissingFileError(f"{pattern}: {cause}", path=pattern)
        self.add(chosen)


def _is_data(path: Path) -> bool:
    """Whether the name is a data file's. Leaving one out in silence would lose its rows."""
    packed = path.suffix.lower() in (".bz2", ".xz", ".lz4")
    if packed and _native.is_data_file(path.stem) and not path.with_suffix("").exists():
        raise DataError(f"{path}: only gzip and zstd compression can be read")
    return _native.is_data_file(path)


def find_sources(source: SourceLike, **mirroring: Any) -> list[Source]:
    """One `Source`, or one for each part of a mixture."""
    parts = list(source.items()) if isinstance(source, Mapping) else [(source, 1.0)]
    for part, weight in parts:
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise SettingsError(f"the weight of {part} must be a positive number, not {weight!r}")
    total = math.fsum(weight for _, weight in parts)
    sources = []
    for part, weight in parts:
        label = ", ".join(map(str, part)) if isinstance(part, (list, tuple)) else str(part)
        sources.append(Source(label, max(1, round(float(weight) / total * _WEIGHT_UNITS))))
        try:
            sources[-1].add(part)
        except OSError as error:
            raise error if isinstance(error, FileError) else FileError(str(error)) from None
    if not sources or not all(source.files for source in sources):
        raise SettingsError("the source is an empty list")
    return sources
