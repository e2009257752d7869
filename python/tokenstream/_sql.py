"""Rewrites a filter so that polars evaluates it exactly, and at a cost linear in its length.

Polars lets integers wrap, so integer arithmetic is widened to 128 bits, with a test for the rows
where even that is too few. Its planning is quadratic in an expression's depth and at last overflows
the stack, so long runs of AND and OR are bracketed into shallow trees.

Only brackets and casts are added, so this need not understand a filter, and polars judges it.
Each piece of text has a one-letter shape, and the grammar is patterns over those letters.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

MOST_TERMS = 10_000
#: Within one term. Polars plans sums and CASE in quadratic time, and other chains in cubic time.
MOST_ADDITIONS, MOST_OPERATIONS = 1_000, 250
#: `MOST_ADDITIONS` products below this add up within 128 bits.
LARGEST_INTEGER = "1e35"
# Polars itself gives up sooner.
_MOST_NESTING = 64
_TERMS_PER_BRACKET = 16

_STRING = r"'(?:[^']++|'')*+'"
_NAME = r'"(?:[^"]++|"")*+"|`[^`]*`'
_NUMBER = r"(?:\d[\d_]*+\.?\d*+|\.\d++)(?:e[-+]?\d+)?"
_CONSTANT = rf"\s*+(?:(?:date\s*|timestamp\s*)?{_STRING}|[-+]?{_NUMBER}|null|true|false)\s*+"
_COMMENT = re.compile(rf"({_STRING}|{_NAME})|--[^\n]*|/\*.*?\*/", re.DOTALL)
# A list of constants is one token, since polars takes it as one value.
_CONSTANTS = rf"(?:(?<=\bin)\s*+\(|\s*+\[){_CONSTANT}(?:,{_CONSTANT})++[)\]]"
_TOKEN = re.compile(
    rf"(?P<constants>{_CONSTANTS})|\s*+(?:(?P<constant>{_STRING}|{_NUMBER})"
    rf"|(?P<name>{_NAME}|[^\W\d]\w*)|::|//|->>?|[<>=!~]+(?:(?<=~)\*)?|\S)",
    re.IGNORECASE,
)
# The shapes: v a value, ( and [ brackets, c CASE, . a field or cast, * and + arithmetic, & AND,
# | OR, b BETWEEN, w WHEN, ; THEN or ELSE, a comma for itself, and ? the rest.
_VALUE, _OTHER = "v", "?"
_SHAPES = {
    **{"and": "&", "or": "|", "between": "b", "case": "c", "when": "w", "then": ";", "else": ";"},
    **dict.fromkeys(["not", "xor", "in", "is", "like", "ilike", "from", "for"], _OTHER),
    **{"+": "+", "-": "+", "*": "*", "/": "*", "//": "*", "%": "*", ".": ".", "::": "."},
    **{sign: sign for sign in ",()[]"},
}
# Functions whose result can outgrow the type of their first argument, with "[]" if that is a list.
_GROWING = {"abs": "", "pow": "", "power": "", "array_sum": "[]"}


class LimitError(Exception):
    """The filter is larger than polars can be trusted with."""


@dataclass(frozen=True)
class _Piece:
    shape: str
    text: str
    #: What stands between the brackets, or between CASE and END.
    inner: list["_Piece"] = field(default_factory=list)
    closing: str = ""


class Condition:
    """A filter, parsed as far as its brackets."""

    def __init__(self, sql: str) -> None:
        tokens = list(_TOKEN.finditer(_COMMENT.sub(lambda found: found[1] or " ", sql).rstrip()))
        self._pieces = _nest(tokens)
        following = [token[0].lstrip() for token in tokens[1:]]
        #: Each name or keyword as it is written, and whether a bracket follows it.
        self.words = [
            (token["name"], after.startswith("("))
            for token, after in zip(tokens, [*following, ""], strict=False)
            if token["name"]
        ]
        terms = 1 + sum(word.lower() in ("and", "or") for word, _ in self.words)
        terms -= sum(word.lower() == "between" for word, _ in self.words)
        if terms > MOST_TERMS:
            raise LimitError(f"it has {terms:,} terms, and the limit is {MOST_TERMS:,}")
        if _depth(self._pieces, "+w") > MOST_ADDITIONS:
            raise LimitError(f"a term has more than {MOST_ADDITIONS:,} additions or WHENs")
        if _depth(self._pieces, "*.[?,") > MOST_OPERATIONS:
            raise LimitError(f"a term has more than {MOST_OPERATIONS:,} operators or arguments")

    def rewrite(self, is_integer: Callable[[str], bool]) -> tuple[str, str]:
        """The condition, and another that is true where its integers grow too large."""
        rewriter = _Rewriter(is_integer)
        condition = rewriter.rewrite(self._pieces)
        overflows = [f"ABS({size}) >= {LARGEST_INTEGER}" for size in rewriter.sizes]
        return condition, _shallow(overflows or ["FALSE"], " OR ")


def _nest(tokens: Iterable[re.Match[str]]) -> list[_Piece]:
    opened = [_Piece("", "")]
    for token in tokens:
        text, word, group = token[0], token[0].lstrip().lower(), opened[-1]
        before = group.inner[-1].shape if group.inner else ""
        shape = _SHAPES.get(word, _VALUE if token.lastgroup else _OTHER)
        if token["name"] and before == ".":
            shape = _VALUE
        # Where no value precedes it, END is a column.
        ends_case = word == "end" and before in (_VALUE, "(", "[")
        if (group.shape, shape) in (("(", ")"), ("[", "]")) or (group.shape == "c" and ends_case):
            opened.pop()
            opened[-1].inner.append(
                replace(group, shape=group.shape.replace("c", "("), closing=text)
            )
        elif shape in "([c":
            opened.append(_Piece(shape, text))
            if len(opened) > _MOST_NESTING:
                raise LimitError(f"its brackets are nested more than {_MOST_NESTING} deep")
        else:
            group.inner.append(_Piece("(" if token["constants"] else shape, text))
    while len(opened) > 1:
        unclosed = opened.pop()
        opened[-1].inner.append(unclosed)
    return opened[0].inner


def _shapes(pieces: list[_Piece]) -> str:
    """Leaves "&" only for the ANDs that join terms."""
    shapes = "".join(piece.shape for piece in pieces)
    return re.sub(r"b([^&b]*)&", r"?\1?", shapes)


def _depth(pieces: list[_Piece], counted: str) -> int:
    """At most how many levels the pieces with `counted` shapes add to polars' expression."""
    shapes, deepest = _shapes(pieces), 0
    for term in re.finditer(r"[^&|,;w]+", shapes):
        # Each product in a sum is a branch of its own.
        branches = [term[0]] if "+" in counted else term[0].split("+")
        own = max(sum(map(branch.count, counted)) for branch in branches)
        brackets = (piece.inner for piece in pieces[slice(*term.span())] if piece.inner)
        deepest = max(deepest, own + max((_depth(inner, counted) for inner in brackets), default=0))
    return deepest + sum(shapes.count(separator) for separator in ",w" if separator in counted)


def _shallow(terms: list[str], operator: str) -> str:
    while len(terms) > _TERMS_PER_BRACKET:
        starts = range(0, len(terms), _TERMS_PER_BRACKET)
        terms = [f" ({operator.join(terms[at : at + _TERMS_PER_BRACKET])})" for at in starts]
    return operator.join(terms)


def _text(pieces: Iterable[_Piece]) -> str:
    return "".join(piece.text for piece in pieces)


def _cast(text: str, kind: str) -> str:
    return f" CAST({text} AS {kind})"


def _merge(pieces: list[_Piece], pattern: str, join: Callable[[list[_Piece]], str]) -> list[_Piece]:
    """Makes one value of each run of pieces whose shapes match."""
    merged, end = [], 0
    for run in re.finditer(pattern, _shapes(pieces)):
        merged += [*pieces[end : run.start()], _Piece(_VALUE, join(pieces[slice(*run.span())]))]
        end = run.end()
    return merged + pieces[end:]


def _split(pieces: list[_Piece], separator: str) -> Iterator[str]:
    for part in re.finditer(f"(?:^|(?<=[{separator}]))[^{separator}]*", _shapes(pieces)):
        yield _text(pieces[slice(*part.span())])


class _Rewriter:
    def __init__(self, is_integer: Callable[[str], bool]) -> None:
        self._is_integer = is_integer
        #: Float expressions, each as large as some integer that the filter computes.
        self.sizes: dict[str, None] = {}

    def rewrite(self, pieces: list[_Piece]) -> str:
        pieces = list(self._flatten(pieces))
        # From the operators that bind most tightly to those that bind least.
        pieces = _merge(pieces, r"(v\(?|\()(\.v\(?|\[)*", _text)
        pieces = _merge(pieces, r"(?<!v)\++v", self._signed)
        pieces = _merge(pieces, r"v(\*v)+", self._product)
        pieces = _merge(pieces, r"v(\+v)+", self._widened)
        pieces = _merge(pieces, r"[^|,;w]+", lambda run: _shallow([*_split(run, "&")], " AND "))
        pieces = _merge(pieces, r"[^,;w]+", lambda run: _shallow([*_split(run, "|")], " OR "))
        return _text(pieces)

    def _flatten(self, pieces: list[_Piece]) -> Iterator[_Piece]:
        """Rewrites what is within each bracket."""
        for before, piece in zip([_Piece("", ""), *pieces], pieces, strict=False):
            if piece.shape == "(" and piece.inner and before.text.strip().lower() in _GROWING:
                inner = self._arguments(before.text, piece.inner)
            else:
                inner = self.rewrite(piece.inner) if piece.inner else ""
            yield _Piece(piece.shape, piece.text + inner + piece.closing)

    def _arguments(self, function: str, pieces: list[_Piece]) -> str:
        comma = (_shapes(pieces) + ",").index(",")
        first, rest = self.rewrite(pieces[:comma]), self.rewrite(pieces[comma:])
        if not self._is_integer(f"{function}({first}{rest})"):
            return first + rest
        suffix = _GROWING[function.strip().lower()]
        self.sizes[f"{function}({_cast(first, 'DOUBLE' + suffix)}{rest})"] = None
        return _cast(first, "HUGEINT" + suffix) + rest

    def _signed(self, pieces: list[_Piece]) -> str:
        *signs, value = pieces
        if value.text.strip().isdigit() or not self._is_integer(value.text):
            return _text(pieces)
        return _text(signs) + _cast(value.text, "HUGEINT")

    def _product(self, pieces: list[_Piece]) -> str:
        factors: list[str] = []
        for sign, value in self._leading_integers(pieces):
            if sign == "%":
                self._measure(factors)
                factors = []
            # A quotient is no larger than its dividend, and a remainder than its divisor.
            if sign not in ("/", "//"):
                factors.append(value)
        self._measure(factors)
        return self._widened(pieces)

    def _measure(self, factors: list[str]) -> None:
        if len(factors) > 1:
            self.sizes[" *".join(_cast(factor, "DOUBLE") for factor in factors)] = None

    def _widened(self, pieces: list[_Piece]) -> str:
        """One wide operand makes an operation wide."""
        texts = [piece.text for piece in pieces]
        for number, (sign, value) in enumerate(self._leading_integers(pieces)):
            if sign in ("+", "-", "*"):
                texts[2 * number] = _cast(value, "HUGEINT")
        return "".join(texts)

    def _leading_integers(self, pieces: list[_Piece]) -> Iterator[tuple[str, str]]:
        """Each operand and the sign before it, until one of another type makes the result so."""
        signs = ["", *(sign.text.strip() for sign in pieces[1::2])]
        operands = zip(signs, (value.text for value in pieces[::2]), strict=True)
        return takewhile(lambda operand: self._is_integer(operand[1]), operands)
