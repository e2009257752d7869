"""SQL row filters, which polars evaluates on Arrow batches from the native reader."""

from __future__ import annotations

import operator
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import _native
from tokenstream._errors import SettingsError

if TYPE_CHECKING:
    import polars as pl

#: Polars plans a chain of operators in cubic time, so a filter's length is capped.
MAX_TOKENS = 1_000
#: Each of these operations is planned once more, to check it for overflow.
MAX_ARITHMETIC = 100

_STRING = r"'(?:[^']++|'')*+'"
_QUOTED = rf"""{_STRING}|"(?:[^"]++|"")*+"|`[^`]*`|\$\$[\s\S]*?\$\$|--[^\n]*|/\*[\s\S]*?\*/"""
_NUMBER = r"(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d+)?"
_CONSTANT = rf"\s*+(?:(?:date\s*|timestamp\s*)?{_STRING}|[-+]?{_NUMBER})\s*+"
# Polars takes a list of constants as one value, so it counts as one token.
_TOKEN = re.compile(rf"{_QUOTED}|in\s*+\({_CONSTANT}(?:,{_CONSTANT})*+\)|{_NUMBER}|\w+|\S", re.I)
_COMPARED_NUMBER = re.compile(
    rf"{_QUOTED}|[^\W\d]\w*|\d*\.?\d*[eE][-+]?\d+"
    r"|(?P<number>\d+\.\d*|\.\d+|(?:=|<>)\s*-?\d+(?![\w.]))"
)
# Polars gives a whole number as few as 32 bits, in which `4 * 1024 * 1024 * 1024` would wrap.
_FACTOR = re.compile(
    r"(?P<number>\d++(?=\s*\*)|(?:\*|pow(?:er)?\s*\()[-\s]*\d++(?![\w.]))"
    rf"|{_QUOTED}|{_NUMBER}|\w+",
    re.IGNORECASE,
)
# These would see one batch of rows at a time, and so give an arbitrary answer.
_ACROSS_ROWS = re.compile(
    r"over|avg|mean|sum|min|max|count|median|first|last|corr|\w+_agg"
    r"|(stdd?ev|var|variance|covar|quantile|percentile|approx)(_\w+)?",
    re.IGNORECASE,
)
# The operations that can overflow, by how polars prints them.
_ARITHMETIC = {
    "[({}) + ({})]": operator.add,
    "[({}) - ({})]": operator.sub,
    "{}.sql_mul([{}])": operator.mul,
    "{}.pow([{}])": operator.pow,
}
_EXAMPLE = "`score > 4.5 AND language = 'en'`"
_SHOWN_CHARACTERS, _SHOWN_CAUSE = 300, 100
# This column gives a filter that names no other its number of rows.
_ROW = "\0row"

_polars_was_forked = False


def _note_fork() -> None:
    global _polars_was_forked
    _polars_was_forked = "polars" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


class ForkedError(Exception):
    """Polars was imported before a fork, and would deadlock on its missing threads."""


class SqlFilter:
    """A filter for the native reader, which calls it only if its result is not in the cache."""

    def __init__(self, sql: str, dataset: _native.Dataset) -> None:
        self._written, self._sql = sql, _suffixed(_FACTOR, "::HUGEINT", sql)
        self._dataset = dataset
        #: The overflow checks for each schema, since parquet files may differ in their types.
        self._overflows: dict[tuple[pl.DataType, ...], list[pl.Expr]] = {}

    def columns(self) -> list[str]:
        """Return the columns that the filter names, spelt as it spells them."""
        if _polars_was_forked:
            raise ForkedError
        names = list(dict.fromkeys(self._expression.meta.root_names()))
        try:
            for name in names:
                self._dataset.resolve(name)
        except SettingsError as unknown:
            hint = "text goes in 'single quotes', and unusual names in \"double quotes\""
            raise self._error(f"{unknown} ({hint})") from None
        return names

    def keep(self, batch: _native.ArrowBatch) -> NDArray[np.bool_]:
        """Return whether each row of `batch` meets the condition."""
        import polars as pl

        try:
            columns = pl.DataFrame(batch).get_columns() if self.columns() else []
            counter = pl.Series(_ROW, [False]).new_from_index(0, len(batch))
            rows = pl.DataFrame([counter, *map(_normalised, columns)])
            verdicts = _evaluate(self._sql, rows)
            if (types := tuple(rows.dtypes)) not in self._overflows:
                _refuse_text_as_number(self._sql, rows.head(1))
                self._overflows[types] = list(_overflow_checks(self._expression, rows.lazy()))
            overflows = rows.select(pl.any_horizontal(False, *self._overflows[types]).any()).item()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._explain(error) from None
        if verdicts.dtype not in (pl.Boolean, pl.Null) or len(verdicts) != len(batch):
            raise self._error(f"it must be true or false for each row, as {_EXAMPLE} is")
        if overflows:
            raise self._error(
                "its integer arithmetic overflows; CAST(... AS HUGEINT) gives an operand "
                "128 bits, as columns have, and CAST(... AS DOUBLE) computes with floats"
            )
        return verdicts.cast(pl.Boolean).fill_null(False).to_numpy()

    @cached_property
    def _expression(self) -> pl.Expr:
        """The parsed filter, checked to be one expression that reads only its own row."""
        import polars as pl

        tokens = _TOKEN.findall(self._written)
        if len(tokens) > MAX_TOKENS:
            cause = f"it has {len(tokens):,} names, values and signs; the limit is {MAX_TOKENS:,}"
            raise self._error(f"{cause}. `column IN (1, 2, ...)` takes any number of constants")
        for word, after in pairwise(tokens):
            if after == "(" and _ACROSS_ROWS.fullmatch(word):
                raise self._error(f"{word} looks across rows, but a filter sees one row at a time")
        try:
            # Merely parsing `read_csv(...)` opens the file, so subqueries are sought in a copy
            # in which such names are spoilt.
            disarmed = pl.sql_expr(re.sub("(?i)(read)_", r"\1__", self._sql))
            if '{"SubPlan":' in disarmed.meta.serialize(format="json"):
                raise self._error("a subquery looks across rows, but a filter sees one at a time")
            expression = pl.sql_expr(self._sql)
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            if "table function" in str(error):
                raise self._error("a filter sees one row at a time, and reads no files") from None
            raise self._error(_syntax_error(error)) from None
        if (count := len(list(_arithmetic(expression)))) > MAX_ARITHMETIC:
            raise self._error(f"it has {count} of +, -, * and pow; the limit is {MAX_ARITHMETIC}")
        return expression

    def _explain(self, error: BaseException) -> SettingsError:
        cause = str(error).strip().splitlines()[0]
        if "sql parser error" in cause:
            cause = _syntax_error(error)
        elif re.search(r"\bstr(ing)?\b", cause, re.IGNORECASE):
            for name in self.columns():
                if example := self._dataset.first_text(name):
                    cause += f"; column {name!r} is text, since {example}"
            cause += (
                ". TRY_CAST(column AS DOUBLE) makes null of what is not a number, "
                "and decimal_comma=True reads 1,234 as a fraction"
            )
        return self._error(cause)

    def _error(self, cause: str) -> SettingsError:
        cut = "..." if len(self._written) > _SHOWN_CHARACTERS else ""
        return SettingsError(f"filter {self._written[:_SHOWN_CHARACTERS]!r}{cut}: {cause}")


def _syntax_error(error: BaseException) -> str:
    # The parser's line and column may be those of the query around the filter.
    cause = re.sub(r" at Line: \d+, Column: \d+", "", str(error).strip().splitlines()[0])
    return f"{cause[:_SHOWN_CAUSE]}; write an SQL condition, such as {_EXAMPLE}"


def _suffixed(numbers: re.Pattern[str], suffix: str, sql: str) -> str:
    return numbers.sub(lambda token: token[0] + (suffix if token["number"] else ""), sql)


def _evaluate(sql: str, rows: pl.DataFrame) -> pl.Series:
    # Unlike `sql_expr`, a query knows the columns' types, and so can compare a date with text.
    return rows.sql(f'SELECT ({sql}\n) AS verdict, "{_ROW}" FROM self')["verdict"]


def _refuse_text_as_number(sql: str, sample: pl.DataFrame) -> None:
    """Raise if text is compared with a number: polars accepts 4.5 there, but refuses 4.5e0."""
    _evaluate(_suffixed(_COMPARED_NUMBER, "e0", sql), sample)


def _normalised(column: pl.Series) -> pl.Series:
    """Return the column with bytes as text, NaN as null, and 128-bit integers."""
    import polars as pl

    def widened(kind: Any) -> Any:
        if isinstance(kind, pl.Struct):
            return pl.Struct({field.name: widened(field.dtype) for field in kind.fields})
        if isinstance(kind, pl.List):
            return pl.List(widened(kind.inner))
        return pl.Int128 if kind.is_integer() else kind

    if column.dtype.is_float():
        return column.fill_nan(None)
    return column.cast(pl.String if column.dtype == pl.Binary else widened(column.dtype))


def _arithmetic(root: pl.Expr) -> Iterator[tuple[pl.Expr, Callable[..., pl.Expr], list[pl.Expr]]]:
    """Yield each sum, difference, product and power in `root`, with its operator and operands."""
    pending = [root]
    while pending:
        node = pending.pop()
        operands = node.meta.pop()[::-1]
        pending += operands
        for form, operation in _ARITHMETIC.items():
            if len(operands) == 2 and str(node) == form.format(*map(str, operands)):
                yield node, operation, operands


def _overflow_checks(expression: pl.Expr, rows: pl.LazyFrame) -> Iterator[pl.Expr]:
    """Yield a condition for each integer operation, true where polars would silently wrap it."""
    import polars as pl

    for node, operation, operands in _arithmetic(expression):
        # An operand that only a query can type, such as a date, is no integer.
        with suppress(pl.exceptions.PolarsError):
            kind: Any = rows.select(node).collect_schema().dtypes()[0]
            if kind.is_integer():
                estimate = operation(*(operand.cast(pl.Float64) for operand in operands))
                least, most = (end.cast(pl.Float64) for end in (kind.min(), kind.max()))
                yield (estimate < least) | (estimate.abs() >= most + 1)
