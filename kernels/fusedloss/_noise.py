"""Sampling noise as a pure function of (seed, step, draw, sample, position, counter).

Each token and each counter gets a 32-bit key; their noise is one more hash of the two combined.
The Triton kernel repeats `mix` and `gumbel` bit for bit. Changing either changes users' samples.
"""

import hashlib
import struct
from dataclasses import dataclass

import torch
from torch import Tensor

# Sampling first picks a tile of this many consecutive codes, then a code in it. Counters 0 to
# TILE − 1 belong to the places in a tile, and counter TILE + i to tile i.
TILE = 256

# Wellons's "lowbias32" integer hash.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


@dataclass(frozen=True)
class NoiseKey:
    """A key for sampling noise. Keys that differ in `seed`, `step` or `draw` are independent.

    Sample b of a batch draws as sample `first_sample + b`, so a rank that passes the global index
    of its first sample gets the tokens that one process would.
    """

    seed: int
    step: int = 0
    draw: int = 0
    first_sample: int = 0

    def __post_init__(self) -> None:
        for name, bits in (("seed", 63), ("step", 63), ("draw", 63), ("first_sample", 31)):
            value = getattr(self, name)
            if not isinstance(value, int):
                raise TypeError(f"NoiseKey.{name} must be an int, not {type(value).__name__}")
            if not 0 <= value < 2**bits:
                raise ValueError(f"NoiseKey.{name} must be in [0, 2**{bits}), not {value}")


def hash_keys(
    key: NoiseKey, samples: int, positions: int, vocabulary: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the int32 keys of all tokens, flattened, and of all counters."""
    digest = hashlib.blake2b(struct.pack("<3q", key.seed, key.step, key.draw), digest_size=12)
    salts = struct.unpack("<3i", digest.digest())
    sizes = [samples, positions, TILE + -(-vocabulary // TILE)]
    indices = [torch.arange(size, dtype=torch.int32, device=device) for size in sizes]
    indices[0] += key.first_sample
    salted = torch.cat([index ^ salt for index, salt in zip(indices, salts, strict=True)])
    sample_keys, position_keys, counter_keys = mix(salted).split(sizes)
    return (sample_keys[:, None] + position_keys).flatten(), counter_keys


def mix(bits: Tensor) -> Tensor:
    """Hash int32 values in place. The masks turn arithmetic shifts into logical ones."""
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    bits *= MULTIPLIERS[0]
    bits ^= (bits >> 15).bitwise_and_(0x1FFFF)
    bits *= MULTIPLIERS[1] - 2**32
    bits ^= (bits >> 16).bitwise_and_(0xFFFF)
    return bits


def gumbel(token_keys: Tensor, counter_keys: Tensor) -> Tensor:
    """Return standard Gumbel noise, [tokens, counters]."""
    bits = mix(token_keys[:, None] ^ counter_keys)
    # An odd multiple of 2⁻²⁴ is exact in fp32 and strictly inside (0, 1).
    uniform = bits.bitwise_and_(0xFFFFFF).bitwise_or_(1).float().mul_(2.0**-24)
    return uniform.log_().neg_().log_().neg_()
