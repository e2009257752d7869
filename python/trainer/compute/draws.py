"""Draw random numbers keyed by their purpose, so that they do not depend on rank or order."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fusedloss import NoiseKey

_ROWS_PER_BLOCK = 256


@dataclass(frozen=True)
class Draws:
    """Draws random numbers for some consecutive samples of a global batch.

    A sample's numbers are a function of the seed, the step, its place in the global batch
    and the purpose. They are the same on any world size, and a resume has none to restore.
    """

    seed: int
    step: int
    samples: range
    # A prefix for every purpose, which tells apart the callers of shared code.
    scope: str = ""

    def uniform(self, purpose: str, *shape: int) -> NDArray[np.float64]:
        """Draw [samples, *shape] uniformly from [0, 1)."""
        bits = np.random.PCG64([self.seed, self.step, _number(self.scope + purpose)])
        bits.advance(self.samples.start * math.prod(shape))
        return np.random.Generator(bits).random((len(self.samples), *shape))

    def normal(self, purpose: str, *shape: int) -> torch.Tensor:
        """Draw [samples, *shape] normals in fp32. Each uses one uniform, so samples never shift."""
        uniform = torch.from_numpy(self.uniform(purpose, *shape))
        return torch.special.ndtri(uniform.clamp(min=2.0**-54)).float()

    def chance(self, purpose: str, probability: float, *shape: int) -> NDArray[np.bool_]:
        return self.uniform(purpose, *shape) < probability

    def integers(self, purpose: str, below: int, *shape: int) -> torch.Tensor:
        return torch.from_numpy((self.uniform(purpose, *shape) * below).astype(np.int64))

    def key(self, purpose: str) -> NoiseKey:
        """Return the key for noise that a fused sampler makes on the device."""
        return NoiseKey(self.seed, self.step, _number(self.scope + purpose), self.samples.start)


def normal_rows(seed: int, purpose: str, shape: torch.Size, rows: slice) -> torch.Tensor:
    """Draw some rows of a standard normal tensor, without making the rest of it."""
    first = rows.start // _ROWS_PER_BLOCK
    last = max(rows.start, rows.stop - 1) // _ROWS_PER_BLOCK
    blocks = [
        np.random.default_rng([seed, _number(purpose), block]).standard_normal(
            (_ROWS_PER_BLOCK, *shape[1:]), dtype=np.float32
        )
        for block in range(first, last + 1)
    ]
    skipped = first * _ROWS_PER_BLOCK
    return torch.from_numpy(np.concatenate(blocks)[rows.start - skipped : rows.stop - skipped])


def _number(purpose: str) -> int:
    return zlib.crc32(purpose.encode()) >> 1
