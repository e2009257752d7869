"""Print a command's log, progress bars and tables on one console, and quiet the libraries."""

import errno
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import IO, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from tokenstream import printable


class _Unfailing:
    """A stream that ignores write errors."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # Python's flush at exit would fail too.
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def flush(self) -> None:
        pass


class _Console(Console):
    """A console that survives a closed pipe or terminal, so that the run can still save."""

    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Unfailing(super().file)


# Paths and prompts may hold brackets and colons, which rich would take for markup.
console = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
log = logging.getLogger("trainer")

# Maps the items left in a progress bar to the work left in the whole run, in any unit.
WorkLeft = Callable[[float], float]

_PLAIN_LINE_SECONDS = 30
_is_quiet = False
# A second bar at a position of its own would move the cursor with escape codes.
_BAR_IN_A_LOG = {"delay": 30, "mininterval": 30, "position": 0}


def shown(message: str) -> str:
    """Return a message without credentials or control characters, and with later lines indented.

    The indent keeps a newline in a file's name from forging another message.
    """
    return "\n  ".join(map(printable, message.split("\n")))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = shown(record.getMessage())
        if record.levelno >= logging.WARNING:
            console.print(f"warning: {message}", style="yellow")
        else:
            console.print(message)


def start_logging() -> None:
    """Send the log to the console. Only the first rank prints, since the others say the same."""
    console.quiet = os.environ.get("RANK", "0") != "0"
    log.handlers = [_ConsoleHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    quiet_libraries()


@contextmanager
def muted(but_for: str) -> Iterator[list[str]]:
    """Print only log lines that start with `but_for`. Yield a list of the exceptions logged."""
    survived: list[str] = []

    def drop(record: logging.LogRecord) -> bool:
        if record.exc_info:
            survived.append(str(record.exc_info[1]))
        if record.getMessage().startswith(but_for):
            console.quiet = was_quiet
            console.print(f"  {shown(record.getMessage())}")
            console.quiet = True
        return False

    was_quiet, console.quiet = console.quiet, True
    log.addFilter(drop)
    try:
        yield survived
    finally:
        log.removeFilter(drop)
        console.quiet = was_quiet


@contextmanager
def progress_bar(
    title: str, total: int, done: int = 0, work_left: WorkLeft | None = None
) -> Iterator[Callable[..., None]]:
    """Yield `advance(note="", count=1)`. Off a terminal, notes become plain lines."""
    pace = _Pace(total, done, work_left or float)
    if not console.is_terminal:
        yield partial(pace.print_line, title)
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[left]}", style="progress.remaining"),
        progress.TextColumn("{task.fields[note]}", markup=False),
    )
    with progress.Progress(*columns, console=console, refresh_per_second=2) as bar:
        task = bar.add_task(printable(title), total=total, completed=done, left="", note="")

        def advance(note: str = "", count: int = 1) -> None:
            bar.update(task, advance=count, left=pace.advance(count))
            if note:
                bar.update(task, note=printable(note))

        yield advance


@contextmanager
def progress_if_slow(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done, total)`, which shows a progress bar once two seconds have passed."""
    started, shown = time.monotonic(), 0
    with ExitStack() as opened:
        advance = None

        def report(done: int, total: int) -> None:
            nonlocal advance, shown
            percent = 100 * done // max(total, 1)
            if advance is None and time.monotonic() - started > 2:
                advance, shown = opened.enter_context(progress_bar(title, 100, percent)), percent
            if advance and shown < percent:
                advance(count=percent - shown)
                shown = percent

        yield report


class _Pace:
    """Estimates the time left from the rate of work so far."""

    def __init__(self, total: int, done: int, work_left: WorkLeft) -> None:
        self.total, self.done, self._work_left = total, done, work_left
        self._since = time.monotonic(), work_left(total - done)
        self._is_warm, self._printed = False, time.monotonic()

    def advance(self, count: int) -> str:
        """Mark `count` items as done, and return the time left as text."""
        self.done += count
        now, work = time.monotonic(), self._work_left(self.total - self.done)
        then, work_then = self._since
        if not self._is_warm:  # The first items include compiling, so the rate starts after them.
            self._since, self._is_warm = (now, work), True
        seconds_per_unit = (now - then) / (work_then - work) if work < work_then else 0
        later = self._work_left(0)
        here, in_all = (
            timedelta(seconds=round(seconds_per_unit * w)) for w in (work - later, work)
        )
        return f"{here} left ({in_all} in the whole run)" if later else f"{here} left"

    def print_line(self, title: str, note: str = "", count: int = 1) -> None:
        """Advance, and print a plain line if there is a note or the last line is old."""
        left, now = self.advance(count), time.monotonic()
        if note or now - self._printed > _PLAIN_LINE_SECONDS:
            line = f"{title} {self.done}/{self.total}  {left}  {note}"
            console.print(printable(line.rstrip(" ")))
            self._printed = now


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a column of names, then columns of figures."""
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(title, justify="right" if position else "left")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)


def quiet_libraries() -> None:
    """Hide the libraries' progress bars and harmless warnings. Call it before tqdm is imported.

    No library's verbosity is lowered, so reports of missing weights and slow fallbacks remain.
    """
    global _is_quiet
    _is_quiet = True
    # transformers' own switch would hide the hub's downloads too.
    os.environ.setdefault("TQDM_DISABLE", "1")
    # peft imports bitsandbytes if it is there, which then misses a CPU kernel that we never use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    logging.getLogger("transformers.tokenization_utils_base").addFilter(_is_not_about_length)
    pipeline = "diffusers.pipelines.stable_diffusion_3.pipeline_stable_diffusion_3"
    logging.getLogger(pipeline).filters = [_FirstTruncations()]
    # peft corrects this itself, for GPT-2's transposed layers.
    warnings.filterwarnings("ignore", "fan_in_fan_out is set to False")
    # Harmful only if the result is changed in place, and these two modules' results never are.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP(Head|ScienceNetwork)\) ret")


@contextmanager
def download_bar() -> Iterator[Any]:
    """Yield a `tqdm_class` for the hub, which shows a bar only for a slow download."""
    if not _is_quiet:
        yield None
        return
    from huggingface_hub.utils import tqdm

    bars: list[tqdm] = []

    class BytesIfSlow(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            pace = {"delay": 2} if sys.stderr.isatty() else _BAR_IN_A_LOG
            options |= {"disable": options.get("unit") != "B", **pace}
            super().__init__(*arguments, **options)
            bars.append(self)

        def display(self, *arguments: Any, **options: Any) -> Any:
            # The hub asks for a redraw at the end, which tqdm grants whatever the delay.
            is_due = self.n > 0 and self.format_dict["elapsed"] >= self.delay
            return is_due and super().display(*arguments, **options)

    try:
        yield BytesIfSlow
    finally:
        for bar in bars:  # The hub leaves them open, and the log would go on in their line.
            bar.close()


def _is_not_about_length(record: logging.LogRecord) -> bool:
    """Drop the warning about long texts, which are cut or refused before a model sees them."""
    return not record.getMessage().startswith("Token indices sequence length is longer")


class _FirstTruncations(logging.Filter):
    """Passes only the first of diffusers' warnings about cut prompts, for each text encoder."""

    def __init__(self) -> None:
        super().__init__()
        self._causes: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        cause = record.getMessage().partition(":")[0]
        if "was truncated because" not in cause:
            return True
        is_first = cause not in self._causes
        self._causes.add(cause)
        record.msg = f"{record.msg} (Further prompts that this limit cuts are not reported.)"
        return is_first


class Notices:
    """Logs each warning once, however many epochs meet it, and at most `most` of them."""

    def __init__(self, most: float = math.inf) -> None:
        self._most = most
        self._subjects: set[str] = set()

    def warn(self, message: str, subject: str = "") -> None:
        """Log a warning, unless one with the same subject, by default its text, was logged."""
        if (subject or message) not in self._subjects and len(self._subjects) < self._most:
            self._subjects.add(subject or message)
            log.warning(message)
