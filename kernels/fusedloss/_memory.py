"""Allocation of the large buffers."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20


def workspace(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, asking Linux for huge pages as NumPy does for its large arrays.

    Each call gets fresh pages, and faulting them in 4 KiB at a time takes four times as long.
    """
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if torch.compiler.is_compiling() or type(tensor) is not Tensor:  # It has no memory yet.
        return tensor
    if sys.platform == "linux" and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skip = -tensor.data_ptr() % _HUGE_PAGE_BYTES
        start, size = ctypes.c_void_p(tensor.data_ptr() + skip), tensor.nbytes - skip
        # Only advice: a kernel that declines leaves ordinary pages.
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor
