"""Terminal output of the commands. Text from the user or the data is never read as markup."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import Progress as Bars
from rich.table import Table
from typer.core import TyperGroup

from tokenstream._cache import Item
from tokenstream._checks import Progress
from tokenstream._data import Data, Stages
from tokenstream._messages import harmless, printable

_BAR_WIDTH = 40
_LISTED_ITEMS = 20


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print the block's warnings as one line each, once it has ended."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(f"warning: {printable(str(warning.message))}", file=sys.stderr)


@contextmanager
def progress_bars() -> Iterator[Stages]:
    """Show a bar on standard error for each stage, from its first report to the block's end."""
    console = Console(stderr=True)
    quiet = not console.is_terminal
    with Bars(console=console, transient=True, disable=quiet, redirect_stdout=False) as bars:

        def stage(name: str) -> Progress:
            task = bars.add_task(name, visible=False)
            return lambda done, total: bars.update(task, completed=done, total=total, visible=True)

        yield stage


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def left_out(counts: dict[str, int]) -> str:
    causes = [
        count(number, "duplicate") if cause == "duplicates" else f"{number:,} {cause}"
        for cause, number in counts.items()
        if number
    ]
    return f" (left out: {', '.join(causes)})" if causes else ""


def summary(data: Data) -> str:
    return f"{count(data.kept, 'row')} in {count(len(data.files), 'file')}{left_out(data.skipped)}"


def print_inspection(data: Data, found: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(summary(data))
    console.print(f"{count(found['duplicates'], 'duplicate')} in column {found['column']!r}")

    shown = ("min", "p10", "p50", "p90", "max")
    columns = Table("column", "kind", box=box.SIMPLE_HEAD)
    for name in shown:
        columns.add_column(name, justify="right")
    for name, kind in found["schema"].items():
        quantiles = found["quantiles"].get(name)
        figures = [f"{quantiles[key]:.4g}" for key in shown] if quantiles else []
        columns.add_row(harmless(name), kind, *figures)
    console.print(columns)

    lengths = found["lengths"]
    histogram = Table(lengths["unit"], "rows", "", box=box.SIMPLE_HEAD)
    histogram.columns[0].justify = histogram.columns[1].justify = "right"
    tallest = max((part["rows"] for part in lengths["histogram"]), default=1)
    block = "#" if console.options.ascii_only else "█"
    for part in lengths["histogram"]:
        bar = block * round(_BAR_WIDTH * part["rows"] / tallest)
        histogram.add_row(f"{part['from']:,}-{part['to']:,}", f"{part['rows']:,}", bar)
    console.print(histogram)
    if lengths["truncated_share"] is not None:
        share, limit = lengths["truncated_share"], lengths["max_length"]
        console.print(f"{share:.1%} of rows are truncated at {limit:,} tokens")
    if found["sampled"] < data.kept:
        console.print(f"Quantiles and lengths are from {count(found['sampled'], 'random row')}.")


def size_of(items: Iterable[Item]) -> str:
    return decimal(sum(item.bytes for item in items))


def print_cache(cache_dir: Path, items: list[Item]) -> None:
    for item in items[:_LISTED_ITEMS]:
        print(f"{size_of([item]):>9}  {item.kind:<10}  {item.state:<8}  {harmless(item.source)}")
    if rest := items[_LISTED_ITEMS:]:
        print(f"{size_of(rest):>9}  in {count(len(rest), 'smaller item')}")
    in_use, outdated = (
        size_of(item for item in items if item.state == state) for state in ("in use", "outdated")
    )
    print(
        f"{harmless(str(cache_dir))} holds {size_of(items)}: {in_use} in use, {outdated} outdated."
    )


class PrintableUsage(TyperGroup):
    """A command group whose usage errors are safe to print, though they quote the arguments."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _printable_usage_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Typer exports no base class of them. The one for no arguments at all holds the help.
        if hasattr(error, "format_message") and sys.argv[1:]:
            vars(error)["message"] = printable(vars(error)["message"])
        raise
