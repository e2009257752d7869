"""The memory and speed of common GPUs, for `plan` and for a run's FLOP utilisation."""

import re
from typing import NamedTuple

# The share of a GPU's peak that estimates of time assume.
ASSUMED_UTILISATION = 0.4


class GPU(NamedTuple):
    name: str
    # What a program can use, rounded down. It is a little less than the size on the box.
    memory_gib: int
    # Dense 16-bit matmuls that add in fp32, as the maker states them.
    tflops: int

    @property
    def flops(self) -> float:
        return self.tflops * 1e12


GPUS = {
    gpu.name: gpu
    for gpu in [
        GPU("B200", 178, 2250),
        GPU("H200", 139, 989),
        GPU("H200-NVL", 139, 835),
        GPU("GH200", 94, 989),
        GPU("H100", 79, 989),
        GPU("H100-NVL", 93, 835),
        GPU("H100-PCIe", 79, 756),
        GPU("A100", 79, 312),
        GPU("A100-40GB", 39, 312),
        GPU("L40S", 44, 362),
        GPU("L4", 22, 121),
        GPU("A6000", 47, 155),
        GPU("5090", 31, 210),
        GPU("4090", 23, 165),
    ]
}


def gpu_called(name: str) -> GPU | None:
    """Find a GPU by our name or by its driver's, such as `NVIDIA A100-SXM4-40GB`."""
    matches = (gpu for gpu in GPUS.values() if _words(gpu.name) <= _words(name))
    return max(matches, key=lambda gpu: len(_words(gpu.name)), default=None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
