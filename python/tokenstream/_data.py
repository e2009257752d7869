"""Opens a source's files, indexed and filtered. Every stream and command starts here."""

import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._cache import cache_folder
from tokenstream._checks import PathLike, Progress, ReadOptions
from tokenstream._errors import (
    DamagedIndexError,
    DataError,
    Error,
    NoRowsError,
    SettingsError,
    WorkerError,
)
from tokenstream._filter import ForkedError, SqlFilter
from tokenstream._manifest import IDS_COLUMN, Manifest, file_sha256
from tokenstream._names import find_partitions
from tokenstream._sources import SourceLike, find_sources

#: Given what is about to be done, returns where to report its progress.
Stages: TypeAlias = Callable[[str], Progress]
_Rows = TypeVar("_Rows", bound=Sized)

CAUSES = ("empty", "bad", "filtered")
#: Each file costs memory in every process, and a few files in the cache.
MAX_FILES = 1_000_000
# More threads than this outrun any training step, and each costs memory.
_DEFAULT_THREADS = 4


def thread_count(given: int | None) -> int:
    if given is not None:
        return check.integer("threads", given, most=1024)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _DEFAULT_THREADS)


class Request:
    """The files and options needed to open the same data again, in this process or another."""

    def __init__(
        self,
        source: SourceLike,
        options: ReadOptions,
        *,
        filter: str | None,
        cache_dir: PathLike | None,
        threads: int | None,
        progress: Progress | None = None,
    ) -> None:
        self.options = options
        self.filter = None if filter is None else check.text("filter", filter).strip() or None
        self.cache_dir, self.threads = cache_folder(cache_dir), thread_count(threads)
        self.sources = find_sources(
            source,
            cache_dir=self.cache_dir,
            threads=self.threads,
            progress=check.progress(progress),
        )
        if (files := sum(len(source.files) for source in self.sources)) > MAX_FILES:
            cause = f"the source has {files:,} files, and the limit is {MAX_FILES:,}"
            raise SettingsError(f"{cause}; join them into larger ones")

    @property
    def files(self) -> list[Path]:
        return [path for source in self.sources for path in source.files]

    @property
    def manifests(self) -> dict[Path, Manifest]:
        return {path: found for source in self.sources for path, found in source.manifests.items()}

    @property
    def has_stored_ids(self) -> bool:
        """Whether every file is a prepared shard that holds the ids of the main column."""
        tokenised = {
            folder
            for folder, manifest in self.manifests.items()
            if manifest.tokenizer and manifest.column == self.options.column
        }
        return all(path.parent in tokenised for path in self.files)

    def with_repeats(self) -> Self:
        """Return this request with the links and copies that were left out as repeats."""
        twin = copy(self)
        twin.sources = [replace(one, files=one.with_repeats or one.files) for one in self.sources]
        return twin

    def mentions(self, column: str) -> bool:
        """Return whether the extra columns or the filter contain this name."""
        word = re.compile(rf"(?<!\w){re.escape(column)}(?!\w)", re.IGNORECASE)
        texts = (*self.options.columns, *self.options.objects, self.filter or "")
        return any(map(word.search, texts))


@dataclass(frozen=True, slots=True)
class FileSummary:
    path: Path
    rows: int
    kept: int
    kept_bytes: int
    #: For each of `CAUSES`.
    skipped: tuple[int, int, int]
    fingerprint: int
    #: Follows the header of a CSV or TSV file; 0 for other files.
    header: int
    is_parquet: bool


class Data:
    """The opened files of a request. With `thorough`, every index is checked in full."""

    def __init__(
        self, request: Request, progress: Progress | None = None, *, thorough: bool = False
    ) -> None:
        self.request = request
        searched = (folder for source in request.sources for folder in source.folders)
        self.partitions = find_partitions(request.files, searched, request.mentions)
        self.native = _open(request, self.partitions, check.progress(progress), thorough)
        summaries = zip(request.files, self.native.files(), strict=True)
        self.files = [FileSummary(path, *summary) for path, summary in summaries]
        self.kinds: dict[str, str] = dict(json.loads(self.native.kinds()))
        #: The main column, as the files spell it.
        self.column = self.native.resolve(request.options.column)
        self.holds_ids = self.kinds[self.column] == "int_list"
        self.kept = sum(file.kept for file in self.files)
        self.skipped = _count_skipped(self.files)

    def headings(self) -> list[object]:
        """Return each file's header hash and partition values, which its rows' hash omits."""
        names, values, folders = (self.partitions[key] for key in ("names", "values", "folders"))
        read = [at for at, name in enumerate(names) if self.request.mentions(name)]
        return [
            (file.header, *(values[folders[number]][at] for at in read))
            for number, file in enumerate(self.files)
        ]

    def sources(self) -> list[dict[str, int]]:
        """Return each source's rows and weight, as the native order takes them."""
        sources = zip(self.request.sources, self.rows_by_source(), strict=True)
        return [{"rows": rows, "weight": source.weight} for source, rows in sources]

    def rows_by_source(self) -> list[int]:
        """Count each source's kept rows, and refuse a source that has none."""
        counts, start = [], 0
        for source in self.request.sources:
            files = self.files[start : start + len(source.files)]
            start += len(files)
            counts.append(sum(file.kept for file in files))
            if not counts[-1]:
                lost = [
                    f"{count} {cause}" for cause, count in _count_skipped(files).items() if count
                ]
                why = f" left: {', '.join(lost)}" if lost else ""
                raise NoRowsError(f"{source.label} has no rows{why}")
        return counts


def verified(request: Request, stages: Stages) -> Data:
    """Open the data after checking its prepared shards' checksums, and read every row."""
    shards = [
        (folder / shard.name, shard.sha256)
        for folder, manifest in request.manifests.items()
        for shard in manifest.shards
    ]
    progress, damaged = stages("Checking shards"), []
    for done, (path, sha256) in enumerate(shards, 1):
        if file_sha256(path) != sha256:
            damaged.append(f"{path}: the shard does not match the manifest's checksum")
        progress(done, len(shards))
    if damaged:
        raise DataError("; ".join(damaged))

    data = Data(request, stages("Indexing"), thorough=True)
    for _ in reporting(data.native.batches(list(data.kinds)), data.kept, stages("Reading")):
        pass
    return data


def reporting(batches: Iterable[_Rows], total: int, progress: Progress) -> Iterator[_Rows]:
    """Yield `batches`, and report how many of `total` rows have been consumed."""
    done = 0
    for batch in batches:
        yield batch
        done += len(batch)
        progress(done, total)


def _count_skipped(files: list[FileSummary]) -> dict[str, int]:
    return {cause: sum(file.skipped[at] for file in files) for at, cause in enumerate(CAUSES)}


def _open(
    request: Request, partitions: dict[str, Any], progress: Progress, thorough: bool
) -> _native.Dataset:
    files, options = request.files, request.options.for_engine()
    if request.has_stored_ids:
        options["columns"] = sorted({*options["columns"], IDS_COLUMN})
    settings = json.dumps([options, partitions])
    arguments = (files, settings, request.cache_dir, request.threads, progress)

    # Each failure repairs one file at least, so this many tries are enough for a sound disk.
    for _ in range(len(files) + 3):
        try:
            dataset = _native.Dataset(*arguments)
            if request.filter:
                sql = SqlFilter(request.filter, dataset)
                dataset = dataset.select(request.filter, sql, progress)
            if thorough:
                dataset.check()
        except ForkedError:
            _index_in_new_process(request)
        except DamagedIndexError:
            continue
        else:
            return dataset
    raise DamagedIndexError(f"the indexes in {request.cache_dir} are damaged as soon as built")


def _index_in_new_process(request: Request) -> None:
    command = [sys.executable, "-c", f"import {__name__} as data; data.index_for_parent()"]
    child = subprocess.run(command, input=pickle.dumps(request), capture_output=True, check=False)
    if child.returncode:
        raise WorkerError(
            f"applying the filter failed: {child.stderr.decode(errors='replace').strip()}"
        )
    if child.stdout:
        raise pickle.loads(child.stdout)


def index_for_parent() -> None:
    """Build the indexes of a request, in the child process of `_index_in_new_process`."""
    try:
        Data(pickle.load(sys.stdin.buffer))
    except Error as error:
        pickle.dump(error, sys.stdout.buffer)
