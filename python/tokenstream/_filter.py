"""SQL row filters, which polars evaluates on Arrow batches from our own reader."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING

from tokenstream import _native
from tokenstream._errors import SettingsError
from tokenstream._sql import LARGEST_INTEGER, Condition, LimitError

if TYPE_CHECKING:
    import numpy as np
    import polars as pl
    from numpy.typing import NDArray

_NUMBER_OR_WORD = re.compile(
    r"""'(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|[^\W\d]\w*"""
    r"|\d*\.?\d*[eE][-+]?\d+|(?P<number>\d+\.\d*|\.\d+|(?:=|<>)\s*-?\d+(?![\w.]))"
)
# These would see one batch of rows at a time, and so give an arbitrary answer.
_ACROSS_ROWS = re.compile(
    r"select|over|avg|mean|sum|min|max|count|median|first|last|corr|\w+_agg"
    r"|(stdd?ev|var|variance|covar|quantile|percentile|approx)(_\w+)?",
    re.IGNORECASE,
)
_EXAMPLE = "`score > 4.5 AND language = 'en'`"
_SHOWN_CHARACTERS = 300
# This column gives a filter that names no other its number of rows.
_ROW = "\0row"

_polars_was_forked = False


def _note_fork() -> None:
    global _polars_was_forked
    _polars_was_forked = "polars" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


class ForkedError(Exception):
    """Polars would wait for ever here, on threads that a fork left behind."""


def _query(condition: str, overflow: str = "FALSE") -> str:
    return f'SELECT ({condition}) AS verdict, ({overflow}) AS overflow, "{_ROW}" FROM self'


def _unquoted(word: str) -> str:
    return word[1:-1].replace('""', '"') if word[0] == '"' else word.strip("`")


def _with_exponent(token: re.Match[str]) -> str:
    return f"{token[0]}e0" if token["number"] else token[0]


def _as_in_text(column: pl.Series) -> pl.Series:
    """Polars ranks NaN above every number; here it is a gap, as in a text file."""
    import polars as pl

    if column.dtype == pl.Binary:
        return column.cast(pl.String)
    return column.fill_nan(None) if column.dtype.is_float() else column


class SqlFilter:
    """Called by the native reader, and only when the cache lacks this filter's result."""

    def __init__(self, sql: str, dataset: _native.Dataset) -> None:
        self._sql = sql
        self._dataset = dataset
        #: Parquet files may differ in their types, and so need queries of their own.
        self._queries: dict[tuple[pl.DataType, ...], str] = {}

    def columns(self) -> list[str]:
        """The columns that the filter may name, spelt as it spells them."""
        if _polars_was_forked:
            raise ForkedError
        return self._names

    def keep(self, batch: _native.ArrowBatch) -> NDArray[np.bool_]:
        import polars as pl

        try:
            columns = pl.DataFrame(batch).get_columns() if self._names else []
            counter = pl.Series(_ROW, [False]).new_from_index(0, len(batch))
            rows = pl.DataFrame([counter, *map(_as_in_text, columns)])
            types = tuple(rows.dtypes)
            if types not in self._queries:
                self._queries[types] = self._plan(rows.head(1))
            verdicts, overflows, _ = rows.sql(self._queries[types]).get_columns()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._explain(error) from None
        if verdicts.dtype not in (pl.Boolean, pl.Null) or len(verdicts) != len(batch):
            raise self._error(f"it must be true or false for each row, as {_EXAMPLE} is")
        if overflows.any():
            raise self._error(
                f"its integer arithmetic overflows, reaching {LARGEST_INTEGER} or more; "
                "CAST(column AS DOUBLE) computes with floats"
            )
        if verdicts.dtype == pl.Null or verdicts.has_nulls():
            verdicts = verdicts.cast(pl.Boolean).fill_null(False)
        return verdicts.to_numpy()

    @cached_property
    def _condition(self) -> Condition:
        try:
            return Condition(self._sql)
        except LimitError as error:
            hint = "`column IN (1, 2, ...)` takes any number of constants"
            raise self._error(f"{error}; {hint}") from None

    @cached_property
    def _names(self) -> list[str]:
        names = []
        for word, is_call in dict.fromkeys(self._condition.words):
            if _ACROSS_ROWS.fullmatch(word) and (is_call or word.lower() == "select"):
                raise self._error(f"{word} looks across rows, but a filter sees one row at a time")
            if not is_call and (name := _unquoted(word)):
                with suppress(SettingsError):
                    self._dataset.resolve(name)
                    names.append(name)
        return list(dict.fromkeys(names))

    def _plan(self, sample: pl.DataFrame) -> str:
        import polars as pl

        @cache
        def is_integer(expression: str) -> bool:
            if expression.strip().isdigit():
                return True
            try:
                kind = sample.lazy().sql(_query(expression)).collect_schema()["verdict"]
            except pl.exceptions.PolarsError:
                # Running the whole filter will say what is wrong with it.
                return False
            return kind.is_integer() or kind == pl.Boolean

        condition, overflow = self._condition.rewrite(is_integer)
        if pl.String in sample.dtypes:
            # Polars compares text with 4.5 letter by letter, but refuses it with 4.5e0.
            sample.sql(_query(_NUMBER_OR_WORD.sub(_with_exponent, condition)))
        return _query(condition, overflow)

    def _explain(self, error: BaseException) -> SettingsError:
        cause = str(error).strip().splitlines()[0]
        if missing := re.search(r'unable to find column "(.*?)"', cause):
            try:
                self._dataset.resolve(missing[1])
            except SettingsError as unknown:
                hint = "text goes in 'single quotes', and unusual names in \"double quotes\""
                return self._error(f"{unknown} ({hint})")
        if re.search(r"sql parser error|Unterminated|operator .* supported", cause):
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
        cut = "..." if len(self._sql) > _SHOWN_CHARACTERS else ""
        return SettingsError(f"filter {self._sql[:_SHOWN_CHARACTERS]!r}{cut}: {cause}")
