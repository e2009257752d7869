"""Usage errors of a command line, made safe to print."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from typer.core import TyperGroup

from tokenstream._messages import printable


class PrintableUsage(TyperGroup):
    """Makes usage errors safe to print, since they quote the arguments as they were typed."""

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
