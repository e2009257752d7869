"""The preference demo's task: bright shapes beat dim ones, and no caption says so."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from trainer.config.load import PACKAGE
from trainer.io.files import read_text
from trainer.io.media import Clip
from trainer.models.ursa.decoders import DecoderFolder
from trainer.recipes.ursa.toys.shapes import LIT, SHADES, SUBJECTS, Subject, draw_clip

_PAIRS_PER_CAPTION = 16
# Half-way between the two brightest shades.
_BRIGHT = 255 * (SHADES[-1] + SHADES[-2]) / 2


def subjects_in(name: str) -> list[Subject]:
    """Those of one of the demo's lists of captions."""
    captions = read_text(PACKAGE / "demo" / name).splitlines()
    return [subject for subject in SUBJECTS if subject.caption in captions]


def is_bright(clip: Clip) -> bool:
    """Whether most of its lit pixels have the brightest shade."""
    brightness = clip.max(-1)
    return bool(2 * (brightness > _BRIGHT).sum() > (brightness > LIT).sum())


def write_pairs(path: Path) -> None:
    """Made `shade_pairs.parquet`. Two clips are drawn apart, so their places differ too."""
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
