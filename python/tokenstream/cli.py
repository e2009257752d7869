"""The `tokenstream` command. Heavy imports wait for the command that needs them."""

import functools
import inspect as signatures
import json
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from tokenstream import _cache
from tokenstream import _report as report
from tokenstream._batch import Batch
from tokenstream._cache import cache_folder
from tokenstream._checks import MAX_ROW_BYTES, ReadOptions
from tokenstream._data import Data, Request, verified
from tokenstream._errors import DataError, Error, NoRowsError, SettingsError, writing
from tokenstream._messages import harmless, printable
from tokenstream._report import PrintableUsage
from tokenstream._stream import Stream
from tokenstream._tokenizer import load_tokenizer

__all__ = ["main"]


_app = typer.Typer(
    cls=PrintableUsage,
    help="Inspect, index and prepare training data: CSV, TSV, text, JSON Lines and parquet.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(metavar: str, help: str, *names: str, **settings: Any) -> Any:
    return Option(*names, metavar=metavar, help=help, **settings)


_TokenizerPath = Annotated[
    str | None, _option("PATH", "A tokenizer.json, or a folder or Hugging Face id with one.")
]
_CacheDir = Annotated[
    str | None,
    _option("DIR", "The cache; by default $TOKENSTREAM_CACHE or ~/.cache/tokenstream."),
]


def _request(
    source: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Files, folders, globs, URLs or comma lists of them."),
    ],
    column: Annotated[
        str | None,
        _option("NAME", "The column of texts or ids; by default caption, or a prepared folder's."),
    ] = None,
    filter: Annotated[
        str | None, _option("SQL", 'Keep rows that meet this condition: "aesthetic_score > 4.5".')
    ] = None,
    skip_bad_rows: Annotated[
        bool, Option("--skip-bad-rows", help="Skip and count malformed rows, instead of stopping.")
    ] = False,
    format: Annotated[
        str | None,
        _option("FORMAT", "Read as csv, tsv, text, jsonl or parquet, whatever the file's name."),
    ] = None,
    delimiter: Annotated[
        str | None,
        _option("CHAR", r"The character between fields ('\t' for a tab); by default detected."),
    ] = None,
    quoting: Annotated[
        bool | None,
        Option(help="Whether quotes enclose fields; by default in CSV, and detected in TSV."),
    ] = None,
    escape: Annotated[
        str | None,
        _option("CHAR", r"What escapes a quote in a field, such as Spark's \; by default none."),
    ] = None,
    decimal_comma: Annotated[
        bool | None, Option(help="Whether 1,234 is a fraction; by default detected.")
    ] = None,
    encoding: Annotated[
        str | None, _option("NAME", "The encoding, such as cp1252, if not UTF-8 or UTF-16.")
    ] = None,
    max_row_bytes: Annotated[
        int, _option("N", "The size limit of a row; a longer one counts as malformed.")
    ] = MAX_ROW_BYTES,
    threads: Annotated[
        int | None, _option("N", "Reader threads; by default one per core, up to four.")
    ] = None,
    cache_dir: _CacheDir = None,
) -> Request:
    """Build a request from the arguments that every command with a source shares."""
    options = ReadOptions(
        format=format,
        delimiter="\t" if delimiter == r"\t" else delimiter,
        quoting=quoting,
        escape=escape,
        decimal_comma=decimal_comma,
        encoding=encoding,
        max_row_bytes=max_row_bytes,
        skip_bad_rows=skip_bad_rows,
    )
    with report.progress_bars() as stages:
        request = Request(
            source,
            options,
            filter=filter,
            cache_dir=cache_dir,
            threads=threads,
            progress=stages("Downloading"),
        )
    prepared = (manifest.column for manifest in request.manifests.values())
    options.column = column or next(prepared, options.column)
    return request


def _command(run: Callable[..., None]) -> Callable[..., None]:
    """Register `run` as a command, with the arguments of `_request` in place of its first."""
    shared = signatures.signature(_request).parameters
    _, *own = signatures.signature(run).parameters.values()

    @functools.wraps(run)
    def command(**arguments: Any) -> None:
        with report.plain_warnings():
            request = _request(**{name: arguments.pop(name) for name in shared})
        # End quietly when a pipe closes, as in `tokenstream cat data | head`. Any earlier, a
        # dropped connection would end the command too.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        run(request, **arguments)

    # Help lists a command's own options first.
    parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*own, *shared.values())]
    vars(command)["__signature__"] = signatures.Signature(parameters)
    command.__annotations__ = {one.name: one.annotation for one in parameters}
    return _app.command()(command)


@_command
def cat(
    request: Request,
    limit: Annotated[int | None, _option("N", "Stop after this many rows.", min=0)] = None,
) -> None:
    """Print the main column in order, one JSON value per line."""
    with suppress(NoRowsError):
        # The files have been searched once, and all that was odd about them has been said.
        with report.progress_bars() as stages, warnings.catch_warnings(action="ignore"):
            stream = Stream(
                [path for source in request.sources for path in source.files],
                batch_size=256,
                shuffle=False,
                world_size=1,
                filter=request.filter,
                threads=request.threads,
                cache_dir=request.cache_dir,
                progress=stages("Indexing"),
                **asdict(request.options),
            )
        if stream.skipped["bad"]:
            print(f"Skipped {report.count(stream.skipped['bad'], 'bad row')}.", file=sys.stderr)
        for value in islice(chain.from_iterable(map(_main_column, stream)), limit):
            line = harmless(json.dumps(value, ensure_ascii=False))
            sys.stdout.buffer.write(f"{line}\n".encode())


def _main_column(batch: Batch) -> Iterable[object]:
    if batch.input_ids is None or batch.attention_mask is None:
        return batch.text
    rows = zip(batch.input_ids, batch.attention_mask, strict=True)
    return (ids[mask == 1].tolist() for ids, mask in rows)


@_command
def index(request: Request) -> None:
    """Build the indexes now, so that training starts at once."""
    with report.progress_bars() as stages:
        data = Data(request, stages("Indexing"), thorough=True)
    print(harmless(f"Indexed {report.summary(data)}. The cache is {request.cache_dir}."))


@_command
def inspect(
    request: Request,
    tokenizer: _TokenizerPath = None,
    max_length: Annotated[
        int | None, _option("N", "Report the share of rows with more tokens than this.", min=1)
    ] = None,
    sample: Annotated[
        int, _option("N", "Take quantiles and lengths from about this many rows.", min=1)
    ] = 200_000,
    as_json: Annotated[bool, Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Show the columns, row counts, duplicates, quantiles and lengths."""
    from tokenstream import _inspect

    loaded = load_tokenizer(tokenizer) if tokenizer else None
    with report.progress_bars() as stages:
        data = Data(request, stages("Indexing"), thorough=True)
        if max_length and not (loaded or data.holds_ids):
            raise SettingsError("--max-length needs --tokenizer")
        found = _inspect.inspect(data, loaded, max_length, sample, stages)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        report.print_inspection(data, found)


@_command
def prepare(
    request: Request,
    output: Annotated[str, _option("DIR", "A new folder for the shards.", "--output", "-o")],
    output_format: Annotated[
        Literal["parquet", "jsonl"],
        Option(help="The shards' format; either is compressed with zstd."),
    ] = "parquet",
    shards: Annotated[
        int | None, _option("N", "The number of shards; by default one per 256 MiB.", min=1)
    ] = None,
    keep: Annotated[
        list[str] | None,
        _option("NAME", "A column to keep beside the main one; repeat for more. By default all."),
    ] = None,
    dedup: Annotated[
        bool, Option(help="Keep only the first of rows that are equal in every kept column.")
    ] = True,
    dedup_by: Annotated[
        list[str] | None,
        _option("NAME", "Find duplicates by this column alone; repeat for more columns."),
    ] = None,
    shuffle: Annotated[bool, Option(help="Shuffle all rows.")] = True,
    seed: Annotated[int, _option("N", "The seed of the shuffle.", min=0)] = 0,
    tokenizer: _TokenizerPath = None,
    max_length: Annotated[
        int | None, _option("N", "Store only the first N ids of each row.", min=1)
    ] = None,
) -> None:
    """Filter, de-duplicate, shuffle and tokenise into even shards."""
    from tokenstream import _prepare

    if max_length and not tokenizer:
        raise SettingsError("--max-length needs --tokenizer")
    if dedup_by and not dedup:
        raise SettingsError("--dedup-by cannot go with --no-dedup")
    loaded = load_tokenizer(tokenizer) if tokenizer else None
    _prepare.check_output(output, request)
    recipe = _prepare.Recipe(
        format=output_format,
        shards=shards,
        keep=keep,
        deduplicate=dedup,
        deduplicate_by=dedup_by,
        shuffle=shuffle,
        seed=seed,
        max_length=max_length,
    )
    with report.progress_bars() as stages:
        try:
            data = Data(request, stages("Indexing"), thorough=True)
        except DataError as error:
            if request.options.format is None:
                raise
            hint = "--format is the source's format; --output-format chooses the shards'"
            raise DataError(f"{error}. {hint}") from None
        manifest, is_new = _prepare.prepare(data, Path(output), recipe, loaded, stages)
    rows, files = report.count(manifest.rows, "row"), report.count(len(manifest.shards), "shard")
    verb = "now" if is_new else "already"
    folder = harmless(str(Path(output)))
    print(f"{folder} {verb} holds {rows} in {files}{report.left_out(manifest.dropped)}.")


@_command
def verify(request: Request) -> None:
    """Read every row, and check prepared shards against their manifest."""
    with report.progress_bars() as stages:
        data = verified(request, stages)
    print(f"OK: {report.summary(data)}.")


@_app.command()
def cache(
    prune: Annotated[
        bool,
        Option("--prune", help="Remove entries whose source has changed or gone."),
    ] = False,
    clear: Annotated[
        bool, Option("--clear", help="Remove everything that no running job uses.")
    ] = False,
    cache_dir: _CacheDir = None,
) -> None:
    """List the cache's contents, or remove them to free space."""
    folder = cache_folder(cache_dir)
    items = _cache.contents(folder)
    if prune or clear:
        _cache.prune(folder, {"outdated", "current"} if clear else {"outdated"})
        print(f"The cache held {report.size_of(items)}.")
        items = _cache.contents(folder)
    report.print_cache(folder, items)


def _with_flags(message: str) -> str:
    """Rewrite the Python arguments that a message suggests as command-line options."""
    message = re.sub(r"; (objects= [a-z ]+|set max_length)", "", message)
    message = re.sub(r" (quoting|decimal_comma)=False\b", r" no_\1=True", message)
    message = message.replace(r' escape="\\"', r" --escape '\'")
    switches = r"(?<=[ (])(skip_bad_rows|(no_)?(quoting|decimal_comma))=True\b"
    with_value = r"(?<= )(max_row_bytes|format|encoding|delimiter)="
    bare = r"(?<=set )(column|encoding|delimiter|escape|format)\b|(?<=another )cache_dir"
    return re.sub(
        f"{switches}|{with_value}|{bare}",
        lambda found: "--" + found[0].removesuffix("=True").replace("_", "-").replace("=", " "),
        message,
    )


def main() -> None:
    try:
        # The commands name every other place that they write to themselves.
        with writing("the output", "send it to a disk with room"):
            try:
                _app(prog_name="tokenstream")
            finally:
                _flush_output()
    except (Error, OSError) as error:
        print(f"error: {printable(_with_flags(str(error)))}", file=sys.stderr)
        sys.exit(2)


def _flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python would otherwise try again as it exits, and print that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
