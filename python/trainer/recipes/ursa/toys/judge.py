"""Reads a clip of the video demo from its pixels alone, with no model."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.io.media import Clip
from trainer.recipes.ursa.toys.shapes import COLOURS, DIRECTIONS, SHAPES, STRIDE, Subject, outline

_LIT = 64
# Intersection over union. No two of the shapes overlap by this much.
_LEAST_OVERLAP = 0.7
_OUTLINES = np.stack([outline(shape) for shape in SHAPES])
_COLOUR_NAMES = {channels: name for name, channels in COLOURS.items()}
_DIRECTION_NAMES = {step: name for name, step in DIRECTIONS.items()}


class Reading(NamedTuple):
    """None for whatever the clip does not show clearly."""

    colour: str | None
    shape: str | None
    direction: str | None
    # Whether every frame has one whole shape in one shade, and nothing else, and it moves evenly.
    is_flawless: bool

    def match(self, subject: Subject) -> float:
        """The share of the caption's three attributes that the clip has."""
        return sum(seen == wanted for seen, wanted in zip(self[:3], subject, strict=True)) / 3


def read_clip(clip: Clip) -> Reading:
    lit = clip.max(-1) > _LIT
    shapes, places, overlaps = zip(*map(_find_shape, lit), strict=True)
    # All moves must agree, so frames that are out of order show no direction.
    moves = {tuple(np.sign(move).tolist()) for move in np.diff(places, axis=0)}
    direction = _DIRECTION_NAMES.get(moves.pop()) if len(moves) == 1 else None
    channels = (clip[lit] > _LIT).astype(int).tolist()
    colour = _majority(_COLOUR_NAMES.get(tuple(pixel)) for pixel in channels)
    is_even = direction is not None and not np.diff(places, n=2, axis=0).any()
    is_whole = min(overlaps) == 1 and len(set(shapes)) == len(np.unique(clip[lit], axis=0)) == 1
    return Reading(colour, _majority(shapes), direction, bool(is_even and is_whole))


def _find_shape(lit: NDArray[np.bool_]) -> tuple[str | None, tuple[int, int], float]:
    """The outline and the cell that best explain a frame's lit pixels, and how well they do."""
    windows = np.lib.stride_tricks.sliding_window_view(lit, _OUTLINES.shape[1:])[::STRIDE, ::STRIDE]
    shared = (windows & _OUTLINES[:, None, None]).sum((3, 4))
    overlaps = shared / (lit.sum() + _OUTLINES.sum((1, 2))[:, None, None] - shared)
    shape, row, column = map(int, np.unravel_index(overlaps.argmax(), overlaps.shape))
    best = float(overlaps.max())
    return SHAPES[shape] if best >= _LEAST_OVERLAP else None, (row, column), best


def _majority(votes: Iterable[str | None]) -> str | None:
    counts = Counter(votes)
    return next((name for name, count in counts.items() if 2 * count > counts.total()), None)
