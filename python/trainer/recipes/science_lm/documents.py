"""Turn records into documents: checked, tokenised, annotated, and cut into pieces that fit."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import tokenstream
from trainer.io.terminal import Notices
from trainer.models.causal_lm.origin import TextTokenizer
from trainer.recipes.science_lm.settings import plain_name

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
ANNOTATIONS = ("domain", "equation_spans", "citation_spans")
UNLABELLED = -1
_FAULTS_TO_NAME = 20


def find_equations(text: str) -> list[Span]:
    return [found.span() for found in _EQUATION.finditer(text) if not found["escape"]]


def find_citations(text: str, equations: Sequence[Span]) -> list[Span]:
    """Find the citations outside equations, in which [1, 2] is an interval."""
    spans = [found.span() for found in _CITATION.finditer(text)]
    inside = overlapping(np.array(spans, dtype=np.int64).reshape(-1, 2), equations, len(text))
    return [span for span, is_inside in zip(spans, inside, strict=True) if not is_inside]


def overlapping(ranges: NDArray[np.int64], spans: Sequence[Span], length: int) -> NDArray[np.bool_]:
    """Return which `ranges` [N, 2] share a character with a span, in a text of that length."""
    covered = np.zeros(length + 1, dtype=bool)
    for start, end in spans:
        covered[start + 1 : end + 1] = True
    before = covered.cumsum()
    return before[ranges[:, 1]] > before[ranges[:, 0]]


class Tokens(NamedTuple):
    ids: NDArray[np.int64]
    in_equation: NDArray[np.bool_]
    in_citation: NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Document:
    """A text that every rank knows the length of, and only the rank that trains on it encodes."""

    text: str
    length: int
    tokenizer: TextTokenizer
    domain: int = UNLABELLED
    has_unknown_domain: bool = False
    # None leaves them to be detected.
    equations: list[Span] | None = None
    citations: list[Span] | None = None

    @cached_property
    def tokens(self) -> Tokens:
        text, equations, citations = self.text, self.equations, self.citations
        equations = find_equations(text) if equations is None else equations
        citations = find_citations(text, equations) if citations is None else citations
        ids, offsets = self.tokenizer.document(text)
        assert len(ids) == self.length, f"two tokenizers disagree on {reprlib.repr(text)}"
        return Tokens(ids, *(overlapping(offsets, s, len(text)) for s in (equations, citations)))

    def pieces(self, capacity: int, start: int = 0) -> Iterator["Piece"]:
        """Cut the document into pieces that overlap by one token, so that no target is lost."""
        for first in range(start, self.length - 1, capacity - 1):
            yield Piece(self, first, min(first + capacity, self.length))


@dataclass(frozen=True)
class Piece:
    document: Document
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def is_last(self) -> bool:
        return self.stop == self.document.length


class DocumentReader:
    """Turns rows into documents. A bad record is counted, and does not stop a run."""

    def __init__(self, tokenizer: TextTokenizer, domains: Sequence[str]) -> None:
        self._tokenizer, self._domains = tokenizer, domains
        self._classes = {plain_name(name): number for number, name in enumerate(domains)}
        self._notices = Notices(_FAULTS_TO_NAME)

    def read(self, rows: tokenstream.Batch, locate: Callable[[int], str]) -> list[Document | None]:
        """Return a document for each row, or None for a bad record."""
        documents: list[Document | None] = []
        for row, length in enumerate(self._tokenizer.lengths(rows.text)):
            notes = {name: _present(rows.columns[name][row]) for name in ANNOTATIONS}
            try:
                documents.append(document := self._document(rows.text[row], length, notes))
            except ValueError as error:
                documents.append(None)
                place = locate(int(rows.row_ids[row]))
                self._notices.warn(f"{place} is dropped, and counted in bad_records: {error}.")
                continue
            if document.has_unknown_domain:
                label = reprlib.repr(notes["domain"])
                self._notices.warn(
                    f"{locate(int(rows.row_ids[row]))}: the domain {label} is none of "
                    f"science_lm.domains ({', '.join(self._domains)}). Such documents train "
                    "without a label, and are counted in unknown_domains.",
                    subject=label,
                )
        return documents

    def _document(self, text: str, length: int, notes: dict[str, Any]) -> Document:
        if length < 2:
            raise ValueError("its text has no tokens")
        domain = self._class_of(notes["domain"])
        return Document(
            text=text,
            length=length,
            tokenizer=self._tokenizer,
            domain=domain,
            has_unknown_domain=domain == UNLABELLED and notes["domain"] is not None,
            equations=_spans("equation_spans", notes["equation_spans"], len(text)),
            citations=_spans("citation_spans", notes["citation_spans"], len(text)),
        )

    def _class_of(self, label: Any) -> int:
        if label is None:
            return UNLABELLED
        name = str(int(label) if _is_whole(label) else label)
        return self._classes.get(plain_name(name), UNLABELLED)


def _present(value: Any) -> Any:
    """Return the value, or None for an empty cell or NaN, as tables write an absent field."""
    is_blank = isinstance(value, str) and not value.strip()
    return None if is_blank or (isinstance(value, float) and np.isnan(value)) else value


def _is_whole(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().isdecimal()
    return type(value) is int or (type(value) is float and value.is_integer())


def _spans(name: str, value: Any, characters: int) -> list[Span] | None:
    if value is None:
        return None
    fault = ValueError(f"{name} must be a list of [start, end] pairs, not {reprlib.repr(value)}")
    if isinstance(value, str):  # A table's cell, which pandas fills with Python's tuples.
        try:
            value = json.loads(value.replace("(", "[").replace(")", "]"))
        except (ValueError, RecursionError):
            raise fault from None
    if not isinstance(value, list):
        raise fault
    spans = []
    for entry in value:
        pair = [entry.get("start"), entry.get("end")] if isinstance(entry, dict) else entry
        if not (isinstance(pair, list) and len(pair) == 2 and all(map(_is_whole, pair))):
            raise fault
        start, end = map(int, pair)
        if not 0 <= start <= end <= characters:
            raise ValueError(
                f"{name} has [{start}, {end}], which is no range of its {characters:,} characters"
            )
        spans.append((start, end))
    return spans
