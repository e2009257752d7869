"""Samples as the model sees them, and batches of those."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.models.document_attention import PADDING

NO_LABEL = -100

Codes = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    text_ids: Sequence[int]
    #: [C, T], with the mask id in the cells to predict.
    codes: Codes
    labels: Codes | None = None

    def __len__(self) -> int:
        return len(self.text_ids) + self.codes.shape[1]


@dataclass(frozen=True)
class Inputs:
    #: [B, C, L]. A text position has its id in every codebook's row.
    input_ids: Tensor
    labels: Tensor
    #: [B, L]
    audio_mask: Tensor
    position_ids: Tensor
    document_ids: Tensor

    def label_counts(self) -> Tensor:
        return (self.labels != NO_LABEL).sum((0, 2))

    def document_lengths(self) -> list[int]:
        rows = (row[row != PADDING].bincount().tolist() for row in self.document_ids)
        return [length for row in rows for length in row]


def collate(rows: Sequence[Sequence[Sample]], pad_id: int, length: int | None = None) -> Inputs:
    """Lay each row's samples end to end, and pad to `length` or else to the longest row."""
    length = length or max(sum(map(len, row)) for row in rows)
    shape = (len(rows), len(rows[0][0].codes), length)
    input_ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, NO_LABEL, np.int64)
    audio_mask = np.zeros((len(rows), length), np.bool_)
    position_ids = np.zeros((len(rows), length), np.int64)
    document_ids = np.full((len(rows), length), PADDING, np.int32)
    for row, samples in enumerate(rows):
        start = 0
        for document, sample in enumerate(samples):
            audio, end = start + len(sample.text_ids), start + len(sample)
            input_ids[row, :, start:audio] = sample.text_ids
            input_ids[row, :, audio:end] = sample.codes
            if sample.labels is not None:
                labels[row, :, audio:end] = sample.labels
            audio_mask[row, audio:end] = True
            position_ids[row, start:end] = np.arange(len(sample))
            document_ids[row, start:end] = document
            start = end
    arrays = (input_ids, labels, audio_mask, position_ids, document_ids)
    return Inputs(*map(torch.from_numpy, arrays))
