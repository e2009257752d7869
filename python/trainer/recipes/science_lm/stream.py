"""Draw each step's documents by its curriculum stage's mixture, and pack them into sequences.

Every source is a tokenstream with one cursor for the whole run. A step takes documents until the
next has no room, and that one stays at the head of its source. Nothing is therefore in flight
between steps: a stage changes at its exact step, and the state is one place in each source.

Every rank plans the whole step from lengths, and then builds only its own sequences.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import tokenstream
from trainer.data.planned_stream import PrefetchingStream
from trainer.errors import UserError
from trainer.io.terminal import Notices, log
from trainer.recipes.science_lm.documents import Document, DocumentReader, Piece
from trainer.recipes.science_lm.settings import Stage
from trainer.runs import migrations

_USUAL_MIXTURES = {
    "foundation": {"general": 0.6, "science": 0.3, "reasoning": 0.1},
    "domain": {"general": 0.2, "science": 0.6, "reasoning": 0.1, "papers": 0.1},
    "reasoning": {"general": 0.1, "science": 0.25, "reasoning": 0.55, "papers": 0.1},
    "integration": {"general": 0.15, "science": 0.3, "reasoning": 0.25, "papers": 0.3},
}
_COUNTS = ("documents", "split_documents", "bad_records", "unknown_domains")
T = TypeVar("T")


@dataclass(frozen=True)
class Phase:
    """A curriculum stage, with its steps and its sources' shares in this run."""

    number: int
    name: str
    #: Zero-based.
    steps: range
    #: Above zero, and summing to one.
    shares: dict[str, float]

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.0%} {name}" for name, share in self.shares.items())
        return (
            f"Stage {self.name}, steps {self.steps.start + 1:,} to {self.steps.stop:,}: {shares}."
        )


class Curriculum:
    def __init__(self, stages: Sequence[Stage], sources: Collection[str], steps: int) -> None:
        ordered = sorted(stages, key=lambda stage: stage.start)
        edges = [0, *(_first_step(stage.start, steps) for stage in ordered[1:]), steps]
        self._phases = [
            Phase(number, stage.name, range(*edges[number : number + 2]), _shares(stage, sources))
            for number, stage in enumerate(ordered)
        ]
        for name in sources:
            if not any(name in phase.shares for phase in self._phases):
                raise UserError(
                    f"train_files: no stage draws from {name}. Give the stages a mixture that "
                    f"names it, or call it one of {', '.join(_USUAL_MIXTURES['domain'])}."
                )
        for phase in self._phases:
            if not phase.steps:
                log.warning(f"Stage {phase.name} is too short to get one of {steps:,} steps.")

    def at(self, step: int) -> Phase:
        """Return a step's phase. The last one extends past the run's end, for prefetching."""
        return next((phase for phase in self._phases if step in phase.steps), self._phases[-1])


def _first_step(start: float, steps: int) -> int:
    # Rounded first, since 0.07 × 100 is a little above 7.
    return math.ceil(round(start * steps, 6))


def _shares(stage: Stage, sources: Collection[str]) -> dict[str, float]:
    if stage.mixture:
        weights = stage.mixture
        if unknown := [name for name in weights if name not in sources]:
            raise UserError(
                f"curriculum_stages: {stage.name} draws from {unknown[0]}, which is not among "
                f"the sources of train_files ({', '.join(sources)})."
            )
    elif len(sources) == 1:
        weights = dict.fromkeys(sources, 1.0)
    else:
        usual = _USUAL_MIXTURES.get(stage.name, {})
        weights = {name: share for name, share in usual.items() if name in sources}
        if not weights:
            raise UserError(
                f"curriculum_stages: {stage.name} needs a mixture, which gives shares to the "
                f"sources of train_files ({', '.join(sources)})."
            )
        if absent := [name for name in usual if name not in sources]:
            log.warning(f"Stage {stage.name} does without {', '.join(absent)}: no such source.")
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in sorted(weights.items()) if weight}


class Source:
    """A cursor in an endless stream: a window of rows, a document in it, and a token in that."""

    def __init__(self, rows: tokenstream.Stream, reader: DocumentReader) -> None:
        self.rows, self._reader = rows, reader
        self.seek(
            {"window": rows.state_dict(), "row": 0, "token": 0, "counts": dict.fromkeys(_COUNTS, 0)}
        )

    def place(self) -> dict[str, Any]:
        where = {"window": self._window_start, "row": self._row, "token": self._token}
        return where | {"counts": dict(self.counts)}

    def seek(self, place: Mapping[str, Any], allow_changed_data: bool = False) -> None:
        self.rows.load_state_dict(place["window"], allow_changed_data=allow_changed_data)
        self._window_start = self.rows.state_dict()
        self._row, self._token = place["row"], place["token"]
        self._window: list[Document | None] = []
        #: Since the run began.
        self.counts: dict[str, int] = dict(place["counts"])

    def peek(self, capacity: int) -> Piece:
        for _ in range(2 * self.rows.num_rows):
            while self._row >= len(self._window):
                self._row -= len(self._window)
                self._window_start = self.rows.state_dict()
                self._window = self._reader.read(next(self.rows), self.rows.locate)
            if document := self._window[self._row]:
                # A document that was mended while it was being read may now end before the place.
                start = self._token if self._token < document.length - 1 else 0
                return next(document.pieces(capacity, start))
            self.counts["bad_records"] += 1
            self._row, self._token = self._row + 1, 0
        raise UserError("Every record of a source in train_files is bad.")

    def take(self, piece: Piece) -> None:
        if not piece.is_last:
            self.counts["split_documents"] += piece.start == 0
            self._token = piece.stop - 1
            return
        self.counts["documents"] += 1
        self.counts["unknown_domains"] += piece.document.has_unknown_domain
        self._row, self._token = self._row + 1, 0


@dataclass(frozen=True, kw_only=True)
class Layout:
    #: Of a step, on all ranks.
    sequences: int
    length: int
    #: False gives each piece a sequence of its own.
    packs: bool


@dataclass(frozen=True)
class Step(Generic[T]):
    phase: Phase
    inputs: T
    #: Of all ranks, since the run began.
    counts: dict[str, int]


class CurriculumStream(PrefetchingStream[Step[T]]):
    """Yields steps. `load` turns a step's sequences into this rank's inputs, in the background."""

    def __init__(
        self,
        sources: Mapping[str, Source],
        curriculum: Curriculum,
        layout: Layout,
        load: Callable[[Sequence[list[Piece]]], T],
        prefetch: int,
    ) -> None:
        #: May be replaced until the first step is asked for.
        self.layout = layout
        self._sources, self._curriculum, self._load = sources, curriculum, load
        self._step = 0
        # The mixture in force, and the documents that each source has given under it.
        self._shares: dict[str, float] = {}
        self._drawn: dict[str, int] = {}
        self._notices = Notices()
        super().__init__(prefetch)

    def _seek(self, state: Mapping[str, Any], allow_changed_data: bool) -> None:
        migrations.CURRICULUM_STREAM.check(state, "The state of the curriculum")
        if state["sources"].keys() != self._sources.keys():
            then, now = (", ".join(sorted(names)) for names in (state["sources"], self._sources))
            raise tokenstream.StateError(f"the sources were {then}, and are now {now}")
        for name, source in self._sources.items():
            source.seek(state["sources"][name], allow_changed_data)
        self._step, self._shares, self._drawn = state["step"], state["shares"], {**state["drawn"]}

    def _close(self) -> None:
        for source in self._sources.values():
            source.rows.close()

    def _state(self) -> dict[str, Any]:
        return {
            "version": migrations.CURRICULUM_STREAM.version,
            "step": self._step,
            "shares": self._shares,
            "drawn": dict(self._drawn),
            "sources": {name: source.place() for name, source in self._sources.items()},
        }

    def _prepare(self) -> Step[T]:
        phase = self._curriculum.at(self._step)
        if phase.shares != self._shares:
            self._shares, self._drawn = phase.shares, dict.fromkeys(phase.shares, 0)
        drawn = dict(self._drawn)
        inputs = self._load(self._pack())
        for name, before in drawn.items():
            if self._drawn[name] - before > (held := self._sources[name].rows.num_rows):
                self._notices.warn(
                    f"Source {name} is too small for a step, which repeats its {held:,} documents. "
                    "Lower sequence_length or batch_size_per_gpu, or add data."
                )
        self._step += 1
        return Step(phase, inputs, self._counts())

    def _pack(self) -> list[list[Piece]]:
        """Pack a step. Each piece goes to the first sequence with room, so short ones fill gaps."""
        layout = self.layout
        sequences: list[list[Piece]] = [[] for _ in range(layout.sequences)]
        packer = tokenstream.Packer(layout.length, layout.sequences)
        while True:
            # The source that is furthest behind its share, which interleaves them evenly.
            name = min(self._shares, key=lambda n: ((self._drawn[n] + 0.5) / self._shares[n], n))
            piece = self._sources[name].peek(layout.length)
            chosen = packer.place(len(piece) if layout.packs else layout.length)
            if chosen == layout.sequences:
                return sequences
            sequences[chosen].append(piece)
            self._sources[name].take(piece)
            self._drawn[name] += piece.is_last
            if not piece.is_last:
                self._notices.warn(
                    f"A document of {piece.document.length:,} tokens is longer than "
                    f"sequence_length={layout.length}. All its tokens train, in pieces that do "
                    "not see each other; split_documents in the metrics keeps count.",
                    subject="split",
                )

    def _counts(self) -> dict[str, int]:
        sources = self._sources
        counts = {name: sum(source.counts[name] for source in sources.values()) for name in _COUNTS}
        if len(sources) > 1:
            counts |= {f"documents/{name}": s.counts["documents"] for name, s in sources.items()}
        return counts
