"""List the captioned videos and pictures of a table or a folder."""

import functools
import hashlib
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, urlsplit

import pyarrow as pa

import tokenstream
from trainer.data.captioned_files import captioned_files
from trainer.data.flag_advice import advising_flags
from trainer.data.rows import blaming_place
from trainer.data.tables import (
    PAIR_COLUMNS,
    PairLayout,
    RowPerSpan,
    WholeTable,
    checked_score,
    lists_spans,
    pair_layout,
)
from trainer.errors import UserError
from trainer.io.footage import Span
from trainer.io.locations import is_url
from trainer.io.terminal import log

_CAPTION_COLUMNS = ("caption", "text", "prompt")
# A table with one of the first is of single clips, whatever else it has.
_CLIP_COLUMNS = ("path", "file_name", "videoID")
_FILE_COLUMNS = (*_CLIP_COLUMNS, "video", "video_path", "image", "image_path", "file", "filename")
_PAIRED_CODES = ("codes_win", "codes_lose")
_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl?|parquet)", re.IGNORECASE)
_KOALA_SUFFIXES = (".mp4", ".mkv", ".webm", ".mov")
_TIME = r"""\s*['"](\d+):(\d\d):(\d\d(?:\.\d+)?)['"]\s*"""
_TIMESTAMP = re.compile(rf"\[{_TIME},{_TIME}\]")

Cells = Mapping[str, Any]


class Medium(NamedTuple):
    """A video or picture that a row names."""

    # The name as the source lists it, which stays the same if the source is moved.
    name: str
    path: Path
    span: Span | None = None
    # The bytes of a picture that a cell holds. `path` is then only its column's name.
    content: bytes | None = None


class Scored(NamedTuple):
    score: float
    medium: Medium


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    column: str | None = None
    file_column: str | None = None
    media: Path | None = None
    filter: str | None = None
    encoding: str | None = None
    ignore_timestamps: bool = False
    label: str | None = None
    score: str | None = None


@dataclass(frozen=True, eq=False)
class Part:
    """Consecutive rows of a source."""

    number: int
    rows: range
    # `caption`, which is null for a file without one, and the source's other columns.
    table: pa.Table
    # For each row, one medium per column of codes, or none if it is a tied pair.
    media: list[tuple[Medium, ...]]


@dataclass(frozen=True, kw_only=True)
class ClipSource:
    """The rows of a table or folder, and the way to find each row's media."""

    rows: int
    # Can be iterated over more than once.
    tables: Iterable[pa.Table]
    # The folder whose files are the rows, if there is no table.
    folder: Path | None = None
    caption_column: str = "caption"
    code_columns: tuple[str, ...] = ("codes",)
    # For pairs, the column that says which side wins.
    verdict_column: str | None = None
    # The columns that hold whole files, which are left out of the output.
    file_columns: tuple[str, ...] = ()
    # Raises a ValueError for a row that names no media.
    media_of: Callable[[Cells], tuple[Medium, ...]]
    locate: Callable[[int], str]

    def parts(self, size: int, wanted: Container[int]) -> Iterator[Part]:
        """Cut the source every `size` rows, and yield the parts with the wanted numbers."""
        for number, table in enumerate(_cut(self.tables, size)):
            if number in wanted:
                media, rows = [], range(number * size, number * size + len(table))
                for row, cells in zip(rows, table.to_pylist(), strict=True):
                    with blaming_place(functools.partial(self.locate, row)):
                        media.append(self.media_of(cells))
                kept = table.drop_columns(list(self.file_columns))
                names = self._output_names(kept.column_names)
                yield Part(number, rows, kept.rename_columns(names), media)

    def share(self, size: int, rank: int, ranks: int) -> Iterator[Part]:
        """Yield one rank's parts, dealt out round-robin."""
        return self.parts(size, range(rank, self.rows, ranks))

    def _output_names(self, columns: list[str]) -> list[str]:
        """Rename the caption column, and prefix `source_` to names that the output needs."""
        needed = {"caption", "shape", *self.code_columns}
        taken, names = needed | set(map(str.lower, columns)), []
        for name in columns:
            if name == self.caption_column:
                name = "caption"
            elif name.lower() in needed:
                while name.lower() in taken:
                    name = f"source_{name}"
                taken.add(name.lower())
            names.append(name)
        return names


def open_clips(source: str, options: TableOptions) -> ClipSource:
    folder = Path(source).expanduser()
    if not folder.is_dir():
        return _listed_in_table(source, options)
    metadata = sorted(str(path) for path in folder.iterdir() if _METADATA.fullmatch(path.name))
    if len(metadata) > 1:
        raise UserError(f"Both {metadata[0]} and {metadata[1]} exist. Give one as the source.")
    if metadata:
        return _listed_in_table(metadata[0], options)
    for name, value in vars(options).items():
        if value and name != "encoding":
            option = f"--{name.replace('_', '-')}"
            raise UserError(f"{option} is for tables, and {folder} has no metadata file.")
    return _found_in_folder(folder, options.encoding)


def _found_in_folder(folder: Path, encoding: str | None) -> ClipSource:
    captions = captioned_files(folder, encoding)
    if not any(captions.values()):
        raise UserError(
            f"{folder} has {len(captions):,} videos and pictures, and none has a caption. Put each "
            "in a .txt file of the same name, add a metadata.csv, or give a table as the source."
        )
    try:
        table = pa.table({"caption": list(captions.values()), "path": list(captions)})
    except UnicodeEncodeError as error:
        raise UserError(f"{folder}: the name {error.object!a} is not UTF-8. Rename it.") from None
    return ClipSource(
        rows=len(table),
        tables=[table],
        folder=folder,
        media_of=lambda cells: (Medium(cells["path"], folder / cells["path"]),),
        locate=list(captions).__getitem__,
    )


def _listed_in_table(source: str, options: TableOptions) -> ClipSource:
    table = _open_table(source, options)
    if empty := table.skipped["empty"]:
        log.warning(f"Rows without a {table.column} are left out, {empty:,} in all.")
    timestamp = table.find("timestamp")
    if options.ignore_timestamps and not timestamp:
        raise UserError("--ignore-timestamps: the table has no timestamp column.")
    layout = None if options.file_column or table.find(*_CLIP_COLUMNS) else pair_layout(table)
    if is_url(source) and not options.media and not (layout and layout.holds_files):
        raise UserError("The table is remote. Say with --media which local folder has its files.")
    if layout and timestamp and not options.ignore_timestamps:
        raise UserError("Pairs take their files from the start, so add --ignore-timestamps.")
    if layout:
        return _listed_pairs(table, layout, options)
    if options.label:
        raise UserError(
            f"--label is for pairs, and {table.files[0]} has none. They need {PAIR_COLUMNS}."
        )
    folder = _media_folder(table, options)
    file_of = _file_finder(table, folder, options.file_column)
    clips: WholeTable | RowPerSpan = table
    if timestamp and any(map(lists_spans, next(iter(table))[timestamp].to_pylist())):
        if options.ignore_timestamps or options.score:
            raise UserError(
                f"{table.files[0]} lists several spans of a video in each row, so neither "
                "--ignore-timestamps nor --score applies. They need a row for each clip."
            )
        clips = RowPerSpan(table, timestamp)

    def medium_of(cells: Cells) -> Medium:
        span = _span(cells[timestamp]) if timestamp and not options.ignore_timestamps else None
        return file_of(cells)._replace(span=span)

    if options.score:
        return _best_and_worst(table, _required(table, options.score, "--score"), medium_of, folder)
    return ClipSource(
        rows=clips.rows,
        tables=clips,
        caption_column=table.column,
        media_of=lambda cells: (medium_of(cells),),
        locate=clips.locate,
    )


def _listed_pairs(table: WholeTable, layout: PairLayout, options: TableOptions) -> ClipSource:
    if options.score:
        raise UserError(
            f"--score is for single clips, and {table.files[0]} has pairs. See --label."
        )
    label = _required(table, options.label or layout.label, "--label")
    if label.lower() == layout.opposite:
        raise UserError(f"--label {label} would swap winners and losers. Use {layout.label}.")
    if layout.holds_files and options.media:
        raise UserError(f"--media does not apply: {table.files[0]} holds its pictures itself.")
    folder = None if layout.holds_files else _media_folder(table, options)
    for side in layout.sides:
        table.keep_as_written(side)

    def medium_in(column: str, cell: object) -> Medium:
        if folder:
            return Medium(str(cell), _local_file(folder, cell))
        if not isinstance(cell, bytes):
            raise ValueError(f"its {column} is {cell!r:.40}, not the bytes of a picture")
        return Medium(hashlib.sha256(cell).hexdigest(), Path(column), content=cell)

    def media_of(cells: Cells) -> tuple[Medium, ...]:
        return tuple(medium_in(side, cells[side]) for side in layout.ranked(label, cells[label]))

    return ClipSource(
        rows=table.rows,
        tables=table,
        caption_column=table.column,
        code_columns=_PAIRED_CODES,
        verdict_column=label,
        file_columns=layout.sides if layout.holds_files else (),
        media_of=media_of,
        locate=table.locate,
    )


def _best_and_worst(
    table: WholeTable, score: str, medium_of: Callable[[Cells], Medium], folder: Path
) -> ClipSource:
    """Pair each caption's best and worst clips. Among equal scores, the first clip is taken."""
    extremes: dict[str, tuple[Scored, Scored]] = {}
    seen: set[tuple[str, Path, Span | None]] = set()
    for row, cells in enumerate(cells for part in table for cells in part.to_pylist()):
        with blaming_place(functools.partial(table.locate, row)):
            clip = Scored(checked_score(score, cells[score]), medium_of(cells))
            if (key := (cells[table.column], clip.medium.path, clip.medium.span)) in seen:
                raise ValueError(
                    "its clip has a score already; give one row per clip, with the mean"
                )
        seen.add(key)
        best, worst = extremes.get(cells[table.column], (clip, clip))
        extremes[cells[table.column]] = (
            clip if clip.score > best.score else best,
            clip if clip.score < worst.score else worst,
        )

    def media_of(cells: Cells) -> tuple[Medium, ...]:
        best, worst = extremes[cells["caption"]]
        return (best.medium, worst.medium) if best.score > worst.score else ()

    log.info(f"Pairing the best and worst of {table.rows:,} clips of {len(extremes):,} captions.")
    pairs = [
        {"caption": caption, "score_win": best.score, "score_lose": worst.score}
        | {"path_win": os.path.relpath(best.medium.path, folder)}
        | {"path_lose": os.path.relpath(worst.medium.path, folder)}
        for caption, (best, worst) in extremes.items()
    ]
    return ClipSource(
        rows=len(pairs),
        tables=[pa.Table.from_pylist(pairs)],
        code_columns=_PAIRED_CODES,
        verdict_column=score,
        media_of=media_of,
        locate=list(extremes).__getitem__,
    )


def _required(table: WholeTable, column: str, option: str) -> str:
    if found := table.find(column):
        return found
    raise UserError(
        f"{table.files[0]} has no column {column}, only {', '.join(table.columns)}. "
        f"Name one with {option}."
    )


def _open_table(source: str, options: TableOptions) -> WholeTable:
    """Open a table by --column, or else by the first usual caption column that it has."""
    failed: dict[str, tokenstream.Error] = {}
    with advising_flags(column="--column", encoding="--encoding"):
        for column in [options.column] if options.column else _CAPTION_COLUMNS:
            try:
                table = WholeTable(source, column, options.encoding, options.filter)
            except tokenstream.Error as error:
                failed[column] = error
                continue
            # If an earlier column exists after all, its error had another cause.
            if not table.find(*failed):
                return table
        # The error for a column that is absent lists those that there are.
        errors = ";".join(map(str, failed.values()))
        for column, failure in failed.items():
            if re.search(f'(columns are|among)[^;]*"{column}"', errors, re.IGNORECASE):
                raise failure
        raise next(iter(failed.values()))


def _media_folder(table: WholeTable, options: TableOptions) -> Path:
    if options.media:
        if not options.media.expanduser().is_dir():
            raise UserError(f"--media: there is no folder {options.media}.")
        return options.media.expanduser()
    folder, *others = sorted({file.parent for file in table.files})
    if others:
        raise UserError(
            f"The tables lie in {folder} and in {others[0]}. "
            "Say with --media which folder their paths start from."
        )
    return folder


def _file_finder(table: WholeTable, folder: Path, named: str | None) -> Callable[[Cells], Medium]:
    column = _required(table, named, "--file-column") if named else table.find(*_FILE_COLUMNS)
    if column is None:
        raise UserError(
            f"{table.files[0]} has no column of files, such as path, only "
            f"{', '.join(table.columns)}. Name it with --file-column. Pairs need {PAIR_COLUMNS}."
        )
    table.keep_as_written(column)
    if column != table.find("videoID"):
        return lambda cells: Medium(str(cells[column]), _local_file(folder, cells[column]))
    url = table.find("url")
    return lambda cells: Medium(
        str(cells[column]), _koala_video(folder, cells[column], url and cells[url])
    )


def _local_file(folder: Path, cell: object) -> Path:
    """Return the path that a cell names. This uses `os.path`, which unlike Path never raises."""
    if isinstance(cell, bytes | dict | list):
        raise ValueError(f"it has {cell!r:.40} in place of a file's name. See --file-column")
    name = "" if cell is None else str(cell).strip()
    if not name:
        raise ValueError("it names no file")
    if os.path.isfile(folder / name):  # noqa: PTH113
        return folder / name
    if is_url(name):
        raise ValueError(f"{name} is a URL. Download it, and give the file's path")
    # The table may have been written on Windows.
    return folder / os.path.expanduser(name.replace("\\", "/"))  # noqa: PTH111


def _koala_video(folder: Path, video_id: object, url: object) -> Path:
    """Find the file named after the row's videoID, or else after the YouTube id in its URL."""
    if video_id is None:
        raise ValueError("it has no videoID")
    stems = [video_id, *parse_qs(urlsplit(str(url)).query).get("v", [])]
    paths = [folder / f"{stem}{suffix}" for stem in stems for suffix in _KOALA_SUFFIXES]
    return next(filter(os.path.isfile, paths), paths[0])


def _span(cell: object) -> Span | None:
    """Parse a start and an end time from a list, or from a list's text."""
    if cell is None or cell == "":
        return None
    if not (match := _TIMESTAMP.fullmatch(str(cell).strip())):
        raise ValueError(
            f"its timestamp is {cell}, not a start and an end such as "
            "['0:01:02.500', '0:01:09.000']. To read whole files, add --ignore-timestamps"
        )
    start, end = (
        3600 * int(hours) + 60 * int(minutes) + Fraction(seconds)
        for hours, minutes, seconds in (match.groups()[:3], match.groups()[3:])
    )
    if end < start:
        raise ValueError(f"its timestamp {cell} ends before it starts")
    return Span(start, end)


def _cut(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    rest = None
    for table in tables:
        rest = table if rest is None else pa.concat_tables([rest, table])
        while len(rest) >= size:
            yield rest.slice(0, size)
            rest = rest.slice(size)
    if rest:
        yield rest
