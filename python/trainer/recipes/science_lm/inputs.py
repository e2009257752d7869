"""Sequences of pieces as one micro-batch's tensors."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.recipes.science_lm.documents import UNLABELLED, Piece

IGNORED = -100


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """[B, L] unless noted. Each position is described by the token that it predicts."""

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
