"""Where a text has equations and citations, as half-open ranges of characters."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Span = tuple[int, int]

# Bounded, so that one stray opener neither swallows a paper nor makes the search quadratic.
_IN_PARAGRAPH = r"(?:\\\\|(?!\n[ \t\r]*\n|\\[(\[]|\\\\).){1,4000}?"
_EQUATION = re.compile(
    rf"""
      \\begin\{{(?P<environment>(?:equation|align|alignat|eqnarray|gather|multline)\*?)\}}
        (?:(?!\\begin\{{(?P=environment)\}}).){{0,20000}}? \\end\{{(?P=environment)\}}
    | \\\( {_IN_PARAGRAPH} \\\)
    | \\\[ {_IN_PARAGRAPH} \\\]
    | (?P<escape> \\[\\$] )  # A dollar sign, or the line break in `\\[2pt]`.
    | \$\$ {_IN_PARAGRAPH} \$\$
    | \$ (?!\s) (?: \\. | (?!\n[ \t\r]*\n) [^$\\] ){{1,1000}} (?<!\s) \$ (?!\d)
    """,
    re.VERBOSE | re.DOTALL,
)

_NAME = r"[A-ZÀ-ÖØ-ÞĀ-Ž][^\W\d_]{0,30}+(?:['’-][^\W\d_]{1,30}+){0,2}"
_MONTH = (
    r"(?:January|February|March|April|May|June|July|August|September|October|November|December)"
)
_AUTHORS = rf"""
    (?:(?:van|von|de|der|den|di|la|le)\s){{0,2}} (?!{_MONTH}\b) {_NAME}(?<=[a-zß-ž])
    (?: (?:,?\s(?:and|&)\s|,\s) {_NAME} ){{0,6}} (?:\set\sal\.?)?
"""
_YEAR = r"(?:1[6-9]|20)\d\d[a-z]?"
_WORK = rf"{_AUTHORS} ,?\s {_YEAR} (?:,\s?{_YEAR}){{0,6}} (?:,\spp?\.\s?\d+(?:[-–]\d+)?)?"
_CITATION = re.compile(
    rf"""
      \[ [1-9]\d{{0,2}} (?: \s?[,;–-]\s? [1-9]\d{{0,2}} ){{0,50}} \]
    | \( (?:(?:see|e\.g\.|cf\.),?\s){{0,2}} {_WORK} (?:;\s?{_WORK}){{0,30}} \)
    | \b {_AUTHORS} \s \( {_YEAR} \)
    | \\ (?:[a-z]{{0,5}}cite|Cite)[a-z]{{0,10}}\*?
        (?:\[[^\]]{{0,200}}\]){{0,2}} \{{[^}}]{{1,2000}}\}}
    | (?i:https?://(?:dx\.)?doi\.org/|doi:\s?)? \b 10\.\d{{4,9}}/ [^\s"<>]{{0,300}} [^\W_]
    | (?i:arxiv:\s?|(?:https?://)?arxiv\.org/(?:abs|pdf)/)
        (?: \d{{4}}\.\d{{4,5}} | [a-z-]+(?:\.[A-Z]{{2}})?/\d{{7}} ) (?:v\d+)?
    """,
    re.VERBOSE,
)


def find_equations(text: str) -> list[Span]:
    return [found.span() for found in _EQUATION.finditer(text) if not found["escape"]]


def find_citations(text: str, equations: Sequence[Span]) -> list[Span]:
    """In an equation, [1, 2] is an interval."""
    spans = [found.span() for found in _CITATION.finditer(text)]
    inside = overlapping(np.array(spans, dtype=np.int64).reshape(-1, 2), equations, len(text))
    return [span for span, is_inside in zip(spans, inside, strict=True) if not is_inside]


def overlapping(ranges: NDArray[np.int64], spans: Sequence[Span], length: int) -> NDArray[np.bool_]:
    """Which of `ranges` [N, 2] share a character with a span, in a text of that length."""
    covered = np.zeros(length + 1, dtype=bool)
    for start, end in spans:
        covered[start + 1 : end + 1] = True
    before = covered.cumsum()
    return before[ranges[:, 1]] > before[ranges[:, 0]]
