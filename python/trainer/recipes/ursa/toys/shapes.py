"""The preference demo's data and judge: a coloured shape that crosses a dark field in three frames.

As with a real video tokenizer, a code stands for 8 × 8 pixels. A shape takes four of them, so
twelve codes must agree on its place and shade, neither of which the caption gives.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from trainer.config.load import PACKAGE
from trainer.io.files import read_text
from trainer.io.media import Clip
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes.ursa.toys.untrained import ToyModel, write_task

COLOURS = {
    "red": (1, 0, 0),
    "green": (0, 1, 0),
    "blue": (0, 0, 1),
    "yellow": (1, 1, 0),
    "cyan": (0, 1, 1),
    "magenta": (1, 0, 1),
}
SHAPES = ("ring", "cross", "triangle")
# Rows and columns per frame.
DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
SHADES = (0.6, 0.8, 1.0)
FRAMES, CELLS, STRIDE = 3, 4, 8

# A colour's first codes count through these: shade, shape, and quarter of the shape.
_PARTS = (len(SHADES), len(SHAPES), 4)
# The rest are its backdrop, one for each cell. They look alike, but a model that has to name them
# soon learns where each token lies.
_BACKDROP = math.prod(_PARTS) + torch.arange(CELLS**2).view(CELLS, CELLS)
_CODES_PER_COLOUR = math.prod(_PARTS) + CELLS**2
_TINT = 0.12
_CLIPS = 50_000
# Captions that are often wrong make a teacher that needs guidance, as real ones do.
_REDRAWN = 0.5
# The brightness, out of 255, between the dimmest shade and the backdrop.
LIT = 64
# Intersection over union. No two of the shapes overlap by this much.
_LEAST_OVERLAP = 0.7
_COLOUR_NAMES = {channels: name for name, channels in COLOURS.items()}
_DIRECTION_NAMES = {step: name for name, step in DIRECTIONS.items()}
_PAIRS_PER_CAPTION = 16
# Half-way between the two brightest shades.
_BRIGHT = 255 * (SHADES[-1] + SHADES[-2]) / 2


class Subject(NamedTuple):
    """What a caption says."""

    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moving {self.direction}"


SUBJECTS = tuple(itertools.starmap(Subject, itertools.product(COLOURS, SHAPES, DIRECTIONS)))


def outline(shape: str) -> np.ndarray:
    """Return the pixels that a shape covers, [16, 16]."""
    image = Image.new("1", (2 * STRIDE, 2 * STRIDE))
    pen = ImageDraw.Draw(image)
    if shape == "ring":
        pen.ellipse((1, 1, 14, 14), outline=1, width=3)
    elif shape == "cross":
        pen.rectangle((6, 1, 9, 14), fill=1)
        pen.rectangle((1, 6, 14, 9), fill=1)
    else:
        pen.polygon([(7, 1), (8, 1), (14, 14), (1, 14)], fill=1)
    return np.array(image)


def draw_clip(subject: Subject, random: np.random.Generator) -> Tensor:
    """Draw codes [frames, rows, columns], with a random shade and starting place."""
    colour, shape = list(COLOURS).index(subject.colour), SHAPES.index(subject.shape)
    first = np.ravel_multi_index((random.integers(len(SHADES)), shape, 0), _PARTS)
    travel = np.arange(FRAMES)[:, None] * DIRECTIONS[subject.direction]
    start = random.integers(-travel.min(0), CELLS - 1 - travel.max(0))
    codes = _BACKDROP.repeat(FRAMES, 1, 1)
    for frame, (row, column) in zip(codes, start + travel, strict=True):
        frame[row : row + 2, column : column + 2] = int(first) + torch.arange(4).view(2, 2)
    return colour * _CODES_PER_COLOUR + codes


def write_training_files(output: Path) -> None:
    random = np.random.default_rng(0)
    captions, clips = [], []
    for shown, other in random.integers(len(SUBJECTS), size=(_CLIPS, 2)):
        words = np.where(random.random(3) < _REDRAWN, SUBJECTS[other], SUBJECTS[shown])
        captions.append(Subject(*words).caption)
        clips.append(draw_clip(SUBJECTS[shown], random))
    write_task(output, "shapes", _model(), captions, torch.stack(clips))


def _model() -> ToyModel:
    return ToyModel(
        words=("a", "moving", *COLOURS, *SHAPES, *DIRECTIONS),
        sizes={
            "hidden_size": 64,
            "intermediate_size": 192,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_theta": 10.0,
        },
        codebook=_codebook(),
        shift=3.0,
        squares=_squares(),
        sampling=SamplingRecord(
            # Enough for the last step to be unguided, as a real teacher's is. It mends stray codes.
            num_inference_steps=30,
            num_frames=FRAMES,
            height=CELLS * STRIDE,
            width=CELLS * STRIDE,
            max_prompt_length=5,
        ),
    )


def _codebook() -> Tensor:
    """Build code vectors that are further apart the more of their parts differ."""
    parts = torch.cartesian_prod(*map(torch.arange, _PARTS)).T
    lit = torch.cat([F.one_hot(part) for part in parts], dim=1).float()
    own = torch.block_diag(lit, torch.full((CELLS**2, 1), len(_PARTS) ** 0.5))
    colours = torch.eye(len(COLOURS)).repeat_interleave(_CODES_PER_COLOUR, dim=0)
    return torch.cat([colours, own.repeat(len(COLOURS), 1)], dim=1)


def _squares() -> Tensor:
    outlines = torch.from_numpy(np.stack([outline(shape) for shape in SHAPES])).float()
    quarters = outlines.view(-1, 2, STRIDE, 2, STRIDE).transpose(2, 3).reshape(-1, STRIDE**2)
    lit = torch.cat([shade * quarters for shade in SHADES])
    brightness = F.pad(lit, (0, 0, 0, CELLS**2)).clamp(min=_TINT)
    colours = torch.tensor(list(COLOURS.values())).float()
    return 2 * torch.einsum("ck,bp->cbkp", colours, brightness).flatten(0, 1).flatten(1) - 1


_OUTLINES = np.stack([outline(shape) for shape in SHAPES])


class Reading(NamedTuple):
    """What a clip shows, judged from pixels alone. An attribute that is unclear is None."""

    colour: str | None
    shape: str | None
    direction: str | None
    # Whether every frame has one whole shape in one shade, and nothing else, and it moves evenly.
    is_flawless: bool

    def match(self, subject: Subject) -> float:
        """Return the share of the caption's three attributes that the clip has."""
        return sum(seen == wanted for seen, wanted in zip(self[:3], subject, strict=True)) / 3


def read_clip(clip: Clip) -> Reading:
    lit = clip.max(-1) > LIT
    shapes, places, overlaps = zip(*map(_find_shape, lit), strict=True)
    # All moves must agree, so frames that are out of order show no direction.
    moves = {tuple(np.sign(move).tolist()) for move in np.diff(places, axis=0)}
    direction = _DIRECTION_NAMES.get(moves.pop()) if len(moves) == 1 else None
    channels = (clip[lit] > LIT).astype(int).tolist()
    colour = _majority(_COLOUR_NAMES.get(tuple(pixel)) for pixel in channels)
    is_even = direction is not None and not np.diff(places, n=2, axis=0).any()
    is_whole = min(overlaps) == 1 and len(set(shapes)) == len(np.unique(clip[lit], axis=0)) == 1
    return Reading(colour, _majority(shapes), direction, bool(is_even and is_whole))


def _find_shape(lit: NDArray[np.bool_]) -> tuple[str | None, tuple[int, int], float]:
    """Return the shape and the cell that best explain a frame's lit pixels, and their overlap."""
    windows = np.lib.stride_tricks.sliding_window_view(lit, _OUTLINES.shape[1:])[::STRIDE, ::STRIDE]
    shared = (windows & _OUTLINES[:, None, None]).sum((3, 4))
    overlaps = shared / (lit.sum() + _OUTLINES.sum((1, 2))[:, None, None] - shared)
    shape, row, column = map(int, np.unravel_index(overlaps.argmax(), overlaps.shape))
    best = float(overlaps.max())
    return SHAPES[shape] if best >= _LEAST_OVERLAP else None, (row, column), best


def _majority(votes: Iterable[str | None]) -> str | None:
    counts = Counter(votes)
    return next((name for name, count in counts.items() if 2 * count > counts.total()), None)


def subjects_in(name: str) -> list[Subject]:
    """Return the subjects in one of the demo's lists of captions."""
    captions = read_text(PACKAGE / "demo" / name).splitlines()
    return [subject for subject in SUBJECTS if subject.caption in captions]


def is_bright(clip: Clip) -> bool:
    """Return whether most of a clip's lit pixels have the brightest shade."""
    brightness = clip.max(-1)
    return bool(2 * (brightness > _BRIGHT).sum() > (brightness > LIT).sum())


def write_pairs(path: Path) -> None:
    """Write `shade_pairs.parquet`: independently drawn clips, of which the bright one wins."""
    decoder = DecoderFolder(PACKAGE / "demo/video_teacher/vae").load(torch.device("cpu"))
    random, rows = np.random.default_rng(0), []
    for subject in subjects_in("shapes_training.txt") * _PAIRS_PER_CAPTION:
        clips: dict[str, Tensor] = {}
        while len(clips) < 2:
            codes = draw_clip(subject, random)
            clips["codes_win" if is_bright(decoder.clip(codes)) else "codes_lose"] = codes
        flat = {name: codes.flatten().tolist() for name, codes in clips.items()}
        rows.append({"caption": subject.caption, "shape": list(codes.shape), **flat})
    pq.write_table(pa.Table.from_pylist(rows), path, compression="zstd")
