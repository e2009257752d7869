"""The terminal: one console shared by log lines, progress bars and tables."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich import box, progress
from rich.console import Console
from rich.table import Table

from tokenstream import redact
from trainer.quiet import quiet_libraries

# Paths and prompts may hold brackets and colons, which rich would take for markup.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
log = logging.getLogger("trainer")

_PLAIN_LINE_SECONDS = 30


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {message}", style="yellow")
        else:
            console.print(message)


def start_logging() -> None:
    """Print the log, on the first rank only: the others would say the same."""
    console.quiet = os.environ.get("RANK", "0") != "0"
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    quiet_libraries()


@contextmanager
def progress_bar(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="")`. Off a terminal, notes become plain lines with the time left."""
    if not console.is_terminal:
        yield _PlainProgress(title, total, done).advance
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    # An update of a large model can outlast rich's default window of 30 seconds.
    with progress.Progress(
        *columns, console=console, speed_estimate_period=900, refresh_per_second=2
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")

        def advance(note: str = "") -> None:
            bar.advance(task)
            if note:
                bar.update(task, note=note)

        yield advance


@contextmanager
def progress_if_slow(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done, total)`, for work that is usually over before anyone wonders."""
    started, shown = time.monotonic(), 0
    with ExitStack() as opened:
        advance = None

        def report(done: int, total: int) -> None:
            nonlocal advance, shown
            percent = 100 * done // max(total, 1)
            if advance is None and time.monotonic() - started > 2:
                advance, shown = opened.enter_context(progress_bar(title, 100, percent)), percent
            while advance and shown < percent:
                advance()
                shown += 1

        yield report


class _PlainProgress:
    def __init__(self, title: str, total: int, done: int) -> None:
        self._title, self._total = title, total
        self._done = self._done_at_start = done
        self._started = self._printed = time.monotonic()

    def advance(self, note: str = "") -> None:
        self._done += 1
        now = time.monotonic()
        if note or now - self._printed > _PLAIN_LINE_SECONDS:
            pace = (now - self._started) / (self._done - self._done_at_start)
            left = timedelta(seconds=round(pace * (self._total - self._done)))
            console.print(f"{self._title} {self._done}/{self._total}  {left} left  {note}".rstrip())
            self._printed = now


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a column of names, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(title, justify="right" if position else "left")
    for row in rows:
        table.add_row(*row)
    console.print(table)
