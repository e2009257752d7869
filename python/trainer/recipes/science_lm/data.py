"""Open a run's files, and collate their documents into batches for training and evaluation."""

import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tokenstream
from trainer.compute.world import World
from trainer.config.schema import Files
from trainer.data.held_out import ScoredRows, check_same_holdout
from trainer.data.memo import rows_identity
from trainer.data.planned_stream import pack
from trainer.data.streams import open_stream
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.causal_lm.origin import TextTokenizer
from trainer.recipes.science_lm.documents import (
    ANNOTATIONS,
    UNLABELLED,
    Document,
    DocumentReader,
    Piece,
)
from trainer.recipes.science_lm.settings import Corpus, ScienceSettings
from trainer.recipes.science_lm.stream import Curriculum, CurriculumStream, Layout, Source

IGNORED = -100
_READING = {"batch_size": 256, "objects": ANNOTATIONS}
_OPEN_PACKS = 16
# One document in so many is held out, up to a number that is quick to evaluate.
_HELD_ONE_IN, _MOST_HELD = 20, 256
_ONLY_SOURCE = "corpus"


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A micro-batch, [B, L] unless noted. Each position is described by its target token."""

    input_ids: Tensor
    #: None if each row is one document.
    position_ids: Tensor | None
    labels: Tensor
    in_equation: Tensor
    in_citation: Tensor
    #: [N] flat positions whose label is a digit.
    digit_positions: Tensor
    #: [D] for the pieces that have a domain: its class, and their flat positions [D, 2].
    domains: Tensor
    domain_ranges: Tensor
    #: These two stay on the host: what each term is averaged over, and each piece's tokens.
    counts: dict[str, int]
    lengths: list[int]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        tensors = {k: change(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return dataclasses.replace(self, **tensors)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> "Inputs":
        return self.map(lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def collate(sequences: Sequence[list[Piece]], digits: Collection[int], packs: bool) -> Inputs:
    width = max(sum(map(len, pieces)) for pieces in sequences)
    shape = (len(sequences), width)
    ids, positions = np.zeros((2, *shape), dtype=np.int64)
    in_equation, in_citation = np.zeros((2, *shape), dtype=bool)
    labels = np.full(shape, IGNORED)
    domains, ranges = [], []
    for row, pieces in enumerate(sequences):
        start = 0
        for piece in pieces:
            tokens, stop = piece.document.tokens, start + len(piece)
            targets = slice(piece.start + 1, piece.stop)
            ids[row, start:stop] = tokens.ids[piece.start : piece.stop]
            positions[row, start:stop] = np.arange(len(piece))
            labels[row, start : stop - 1] = tokens.ids[targets]
            in_equation[row, start : stop - 1] = tokens.in_equation[targets]
            in_citation[row, start : stop - 1] = tokens.in_citation[targets]
            if piece.document.domain != UNLABELLED:
                domains.append(piece.document.domain)
                ranges.append((row * width + start, row * width + stop))
            start = stop
        # Padding is one more document, without labels.
        positions[row, start:] = np.arange(width - start)
    digit_positions = np.flatnonzero(np.isin(labels, list(digits)))
    labelled = int((labels != IGNORED).sum())
    return Inputs(
        input_ids=torch.from_numpy(ids),
        position_ids=torch.from_numpy(positions) if packs else None,
        labels=torch.from_numpy(labels),
        in_equation=torch.from_numpy(in_equation),
        in_citation=torch.from_numpy(in_citation),
        digit_positions=torch.from_numpy(digit_positions),
        domains=torch.tensor(domains, dtype=torch.int64),
        domain_ranges=torch.tensor(ranges, dtype=torch.int64).view(-1, 2),
        counts={
            "lm_loss": labelled,
            "equation_loss": int(in_equation.sum()),
            "domain_loss": len(domains),
            "citation_loss": labelled,
            "numerical_loss": len(digit_positions),
        },
        lengths=[len(piece) for pieces in sequences for piece in pieces],
    )


class ScienceData:
    def __init__(self, settings: ScienceSettings, tokenizer: TextTokenizer, length: int) -> None:
        self._settings, self._length, self.digits = settings, length, tokenizer.digits
        self._reader = DocumentReader(tokenizer, settings.science_lm.domains)
        self._sources = _by_name(settings.science_lm.train_files)
        self._held: dict[str, int] = {}

    def training(self, world: World) -> CurriculumStream[list[Inputs]]:
        settings, training = self._settings, self._settings.training
        curriculum = Curriculum(settings.curriculum_stages, self._sources, training.max_train_steps)
        size, rounds = settings.science_lm.batch_size_per_gpu, training.gradient_accumulation_steps
        pins = settings.dataloader.pin_memory and world.device.type == "cuda"

        def load(sequences: Sequence[list[Piece]]) -> list[Inputs]:
            starts = range(world.rank * rounds * size, (world.rank + 1) * rounds * size, size)
            packs = stream.layout.packs
            batches = [collate(sequences[s : s + size], self.digits, packs) for s in starts]
            if not pins:
                return batches
            with torch.cuda.device(world.device):  # Or this thread would start the first GPU too.
                return [inputs.map(torch.Tensor.pin_memory) for inputs in batches]

        stream = CurriculumStream(
            {name: self._source(name) for name in self._sources},
            curriculum,
            Layout(sequences=size * rounds * world.size, length=self._length, packs=True),
            load,
            settings.dataloader.prefetch_steps,
        )
        return stream

    def held_out(self) -> Iterator[tuple[str, list[Document | None]]]:
        """Yield windows of documents with their source's name, the same at every evaluation."""
        for name, rows in self._held_out_rows():
            for window in rows:
                yield name, self._reader.read(window, rows.locate)

    def held_out_identity(self) -> list[object]:
        """Return JSON values that change whenever the held-out sequences may."""
        return [self._length, {name: rows_identity(rows) for name, rows in self._held_out_rows()}]

    def sequences(self, documents: Sequence[Document], packs: bool) -> list[list[Piece]]:
        pieces = [piece for document in documents for piece in document.pieces(self._length)]
        if not packs:
            return [[piece] for piece in pieces]
        members = pack(map(len, pieces), self._length, _OPEN_PACKS).members
        return [[pieces[number] for number in sequence] for sequence in members]

    def first_documents(self, count: int) -> list[Document]:
        """Return some documents: held-out ones if there are any, to see that they can be read."""
        if self._settings.evaluation.has_data:
            usable = (document for _, window in self.held_out() for document in window if document)
            if not (documents := list(islice(usable, count))):
                raise UserError("Every held-out record is bad, so nothing could be evaluated.")
            return documents
        with self._open(next(iter(self._sources.values())), shuffle=False) as rows:
            return [d for d in self._reader.read(next(rows), rows.locate) if d][:count]

    def check_held_out(self, stream_state: Mapping[str, Any]) -> None:
        """Refuse other training files: documents that the run trained on would be scored."""
        if self._settings.evaluation.data:
            return
        if stream_state["sources"].keys() != self._sources.keys():
            raise UserError(
                "train_files has other sources than the run had. "
                "Put the data back, or give evaluation.data."
            )
        settings = self._settings
        for name, place in stream_state["sources"].items():
            files, options = self._sources[name], self._training_options(name)
            check_same_holdout(place["window"], settings, files, settings.dataloader, **options)

    def _held_out_rows(self) -> Iterator[tuple[str, tokenstream.Stream]]:
        settings = self._settings
        scored = ScoredRows.of(settings.evaluation, self._sources, settings.dataloader)
        for name, files in _by_name(scored.source).items():
            holdout = 0 if settings.evaluation.data else self._holdout(name)
            with ScoredRows(files, scored.loader, holdout).open(shuffle=False, **_READING) as rows:
                yield name, rows

    def _source(self, name: str) -> Source:
        rows = self._open(self._sources[name], **self._training_options(name))
        left_out = {"held out": self._holdout(name), **rows.skipped}
        besides = ", ".join(f"{count:,} {cause}" for cause, count in left_out.items() if count)
        log.info(f"Source {name}: {rows.num_rows:,} documents{besides and f', besides {besides}'}.")
        return Source(rows, self._reader)

    def _training_options(self, name: str) -> dict[str, Any]:
        # Sources that hold the same documents must not give them in the same order.
        seed = self._settings.training.seed ^ zlib.crc32(name.encode())
        return {"seed": seed, "epochs": None, "holdout": self._holdout(name), **_READING}

    def _holdout(self, name: str) -> int:
        wanted = self._settings.evaluation.holdout
        if wanted == 0 or (wanted is None and self._settings.evaluation.data):
            return 0
        if name not in self._held:
            with self._open(self._sources[name]) as rows:
                held = wanted or max(1, min(_MOST_HELD, rows.num_rows // _HELD_ONE_IN))
                if held >= rows.num_rows:
                    raise UserError(
                        f"train_files: holding out {held:,} of the {rows.num_rows:,} documents of "
                        f"{name} leaves none. Lower evaluation.holdout; 0 skips the evaluation."
                    )
            self._held[name] = held
        return self._held[name]

    def _open(self, files: Files, **options: Any) -> tokenstream.Stream:
        return open_stream(files, self._settings.dataloader, **_READING | options)


def _by_name(corpus: Corpus) -> dict[str, Files]:
    return corpus if isinstance(corpus, dict) else {_ONLY_SOURCE: corpus}
