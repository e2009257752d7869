"""The demo's data: photographs of garments, which slide to the left or right by chance.

The photographs are Fashion-MNIST (Xiao, Rasul and Vollgraf, arXiv 1708.07747; © 2017 Zalando SE,
MIT licence). There are too many captions and pictures for a toy model to learn them by heart.
"""

import gzip
import itertools
import math
import zlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from trainer.errors import UserError
from trainer.io.files import write_text
from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes.ursa.toys.untrained import ToyModel, write_task

# A caption takes one word from each row. All but the last are the quartiles of a trait.
WORDS = (
    ("tiny", "small", "large", "huge"),
    ("smooth", "plain", "textured", "patterned"),
    ("squat", "low", "high", "tapering"),
    ("rightish", "centred", "upright", "leftish"),
    ("dark", "dim", "pale", "bright"),
    (
        "shirt",
        "trousers",
        "pullover",
        "dress",
        "coat",
        "sandal",
        "blouse",
        "sneaker",
        "bag",
        "boot",
    ),
)
FRAMES, SIDE, STRIDE = 2, 28, 4
# Captions that are often wrong make a teacher that needs guidance, as real ones do.
_REDRAWN = 0.4
# How often each photograph is used, with other wrong words and perhaps the other move.
_COPIES = 6
# The angle on the sphere of codes, per unit of a patch's description.
_ARC = 1.8
_LIT = 0.1


def write_training_files(source: Path, output: Path) -> None:
    pictures = _read(source / "train-images-idx3-ubyte.gz", SIDE, SIDE) / 255
    kinds = _read(source / "train-labels-idx1-ubyte.gz").long()
    codebook, random = _codebook(), np.random.default_rng(0)
    patches = F.pixel_unshuffle(pictures[:, None], STRIDE).movedim(1, -1)
    codes = torch.cat([_nearest_codes(some, codebook) for some in patches.split(1024)])
    words = _words(pictures, kinds)
    blank = int(_nearest_codes(torch.zeros(STRIDE**2), codebook))
    clips = _sliding(codes.repeat(_COPIES, 1, 1), blank, random)
    model = _model(codebook, _palette(patches, codes, codebook))
    told = _often_wrong(words.repeat(_COPIES, 1).numpy(), random)
    write_task(output, "garments", model, _captions(told), clips)
    prompts = dict.fromkeys(_captions(words.numpy()))
    write_text(output / "prompts.txt", "".join(f"{prompt}\n" for prompt in prompts))


def _read(path: Path, *shape: int) -> Tensor:
    """Read an IDX file of bytes, whose header has four bytes and then four for each axis."""
    try:
        content = gzip.decompress(path.read_bytes())
        values = np.frombuffer(content, np.uint8, offset=8 + 4 * len(shape)).reshape(-1, *shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{path} is not a file of Fashion-MNIST: {error}") from None
    return torch.tensor(values)


def _codebook() -> Tensor:
    """Return the 544 directions of the grid {−2, …, 2}⁴: codes like those of URSA's FSQ."""
    points = itertools.product(range(-2, 3), repeat=4)
    return F.normalize(torch.tensor([p for p in points if math.gcd(*p) == 1]).float())


def _planes() -> Tensor:
    """Return the patches [3, pixels] that describe one: flat, brighter below, brighter right."""
    across = torch.linspace(-1, 1, STRIDE).sign().expand(STRIDE, -1)
    return torch.stack([torch.ones_like(across), across.T, across]).flatten(1)


def _nearest_codes(patches: Tensor, codebook: Tensor) -> Tensor:
    """Wrap each patch's mean and two gradients around the sphere, and take the nearest code."""
    description = (2 * patches - 1) @ _planes().T / STRIDE**2
    angle = _ARC * description.norm(dim=-1, keepdim=True)
    direction = torch.cat([angle.sin() * F.normalize(description, dim=-1), angle.cos()], dim=-1)
    return (direction @ codebook.T).argmax(-1)


def _palette(patches: Tensor, codes: Tensor, codebook: Tensor) -> Tensor:
    """Return each code's look: the mean of its patches, and of the one that it describes."""
    described = F.normalize(codebook[:, :3]) * codebook[:, 3:].acos() / _ARC @ _planes()
    sums = described.clamp(-1, 1).index_add(0, codes.flatten(), 2 * patches.flatten(0, -2) - 1)
    counts = 1 + codes.flatten().bincount(minlength=len(codebook))
    return (sums / counts[:, None]).repeat(1, 3)


def _words(pictures: Tensor, kinds: Tensor) -> Tensor:
    """Return each picture's choices of `WORDS`. A trait's quartile is among those of its kind."""
    light, area = pictures.sum((1, 2)), (pictures > _LIT).sum((1, 2))
    roughness = sum(pictures.diff(dim=axis).abs().sum((1, 2)) for axis in (1, 2))
    top, left = (pictures.narrow(axis, 0, SIDE // 2).sum((1, 2)) for axis in (1, 2))
    traits = torch.stack([area, roughness / light, top / light, left / light, light / area], dim=1)
    quartiles = torch.empty_like(traits, dtype=torch.long)
    for kind in kinds.unique():
        ranks = traits[kinds == kind].argsort(dim=0, stable=True).argsort(dim=0)
        quartiles[kinds == kind] = 4 * ranks // len(ranks)
    return torch.cat([quartiles, kinds[:, None]], dim=1)


def _often_wrong(words: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
    """Replace some of the words by other pictures'."""
    return np.where(random.random(words.shape) < _REDRAWN, random.permuted(words, axis=0), words)


def _captions(words: NDArray[np.int64]) -> list[str]:
    return [" ".join(row[n] for row, n in zip(WORDS, each, strict=True)) for each in words.tolist()]


def _sliding(pictures: Tensor, blank: int, random: np.random.Generator) -> Tensor:
    """Give each grid a second frame, in which all of it has moved one cell to one side."""
    wide = F.pad(pictures, (1, 1), value=blank)
    goes_left = torch.from_numpy(random.random((len(pictures), 1, 1)) < 0.5)
    return torch.stack([pictures, wide[..., 2:].where(goes_left, wide[..., :-2])], dim=1)


def _model(codebook: Tensor, squares: Tensor) -> ToyModel:
    return ToyModel(
        words=tuple(itertools.chain(*WORDS)),
        sizes={
            "hidden_size": 96,
            "intermediate_size": 192,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "rope_theta": 10.0,
        },
        codebook=codebook,
        shift=3.0,
        squares=squares,
        sampling=SamplingRecord(
            # Enough for the last step to be unguided, as a real teacher's is. It mends stray codes.
            num_inference_steps=30,
            num_frames=FRAMES,
            height=SIDE,
            width=SIDE,
            max_prompt_length=len(WORDS),
        ),
    )
