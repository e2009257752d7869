"""SQL row filters, which polars evaluates on Arrow batches from our own reader."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from tokenstream import _native
from tokenstream._errors import SettingsError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_TOKEN = re.compile(
    r"""'(?:[^']|'')*'|"(?P<quoted>(?:[^"]|"")*)"|`(?P<ticked>[^`]*)`"""
    r"|(?P<word>[^\W\d]\w*)(?P<call>\s*\()?"
    r"|\d*\.?\d*[eE][-+]?\d+|(?P<number>\d+\.\d*|\.\d+|(?:=|<>)\s*-?\d+(?![\w.]))"
)
# These would see one batch of rows at a time, and so give an arbitrary answer.
_ACROSS_ROWS = re.compile(
    r"select|over|avg|mean|sum|min|max|count|median|first|last|corr|\w+_agg"
    r"|(stdd?ev|var|variance|covar|quantile|percentile|approx)(_\w+)?",
    re.IGNORECASE,
)
_EXAMPLE = "`score > 4.5 AND language = 'en'`"

_polars_was_forked = False


def _note_fork() -> None:
    global _polars_was_forked
    _polars_was_forked = "polars" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


class ForkedError(Exception):
    """Polars would wait for ever here, on threads that a fork left behind."""


def _query(condition: str) -> str:
    return f'SELECT ({condition}\n) AS verdict, "\0row" FROM self'


def _with_exponent(token: re.Match[str]) -> str:
    return f"{token[0]}e0" if token["number"] else token[0]


class SqlFilter:
    """Called by the native reader, and only when the cache lacks this filter's result."""

    def __init__(self, sql: str, dataset: _native.Dataset) -> None:
        self._sql = sql
        self._dataset = dataset

    def columns(self) -> list[str]:
        """The columns that the filter may name, spelt as it spells them."""
        if _polars_was_forked:
            raise ForkedError
        names = []
        for token in _TOKEN.finditer(self._sql):
            word = token["word"] or ""
            if _ACROSS_ROWS.fullmatch(word) and (token["call"] or word.lower() == "select"):
                raise self._error(f"{word} looks across rows, but a filter sees one row at a time")
            name = token["ticked"] or (token["quoted"] or word).replace('""', '"')
            if name and not token["call"]:
                with suppress(SettingsError):
                    self._dataset.resolve(name)
                    names.append(name)
        return list(dict.fromkeys(names))

    def keep(self, batch: _native.ArrowBatch) -> NDArray[np.bool_]:
        import polars as pl

        # The counter gives a filter that names no column its number of rows.
        rows = pl.select(pl.int_range(len(batch)).alias("\0row"))
        try:
            if self.columns():
                # Polars ranks NaN above every number; here it is a gap, as in a text file.
                values = pl.DataFrame(batch).cast({pl.Binary: pl.String}).fill_nan(None)
                rows = rows.hstack(values)
            if pl.String in rows.dtypes:
                # Polars compares text with 4.5 letter by letter, but refuses it with 4.5e0.
                rows.head(1).sql(_query(_TOKEN.sub(_with_exponent, self._sql)))
            verdicts = rows.sql(_query(self._sql)).to_series()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._explain(error) from None
        if verdicts.dtype not in (pl.Boolean, pl.Null) or len(verdicts) != len(batch):
            raise self._error(f"it must be true or false for each row, as {_EXAMPLE} is")
        return verdicts.cast(pl.Boolean).fill_null(False).to_numpy()

    def _explain(self, error: BaseException) -> SettingsError:
        cause = str(error).strip().splitlines()[0]
        if missing := re.search(r'unable to find column "(.*?)"', cause):
            try:
                self._dataset.resolve(missing[1])
            except SettingsError as unknown:
                hint = "text goes in 'single quotes', and unusual names in \"double quotes\""
                return self._error(f"{unknown} ({hint})")
        if re.search(r"sql parser error|operator .* supported", cause):
            # The parser's line and column are those of the query around the filter.
            cause = re.sub(r" at Line: \d+, Column: \d+", "", cause)
            return self._error(f"{cause}; write an SQL condition, such as {_EXAMPLE}")
        if re.search(r"\bstr(ing)?\b", cause, re.IGNORECASE):
            for name in self.columns():
                if example := self._dataset.first_text(name):
                    cause += f"; column {name!r} is text, since {example}"
            cause += (
                ". TRY_CAST(column AS DOUBLE) makes null of what is not a number, "
                "and decimal_comma=True reads 1,234 as a fraction"
            )
        return self._error(cause)

    def _error(self, cause: str) -> SettingsError:
        return SettingsError(f"filter {self._sql!r}: {cause}")
