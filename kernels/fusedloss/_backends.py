"""Choosing a back end."""

from typing import Literal

from torch import Tensor

from fusedloss import _torch_rows
from fusedloss._rows import RowOperations

Backend = Literal["auto", "triton", "torch"]


def check_backend(backend: str) -> None:
    if backend not in ("auto", "triton", "torch"):
        raise ValueError(f'backend must be "auto", "triton" or "torch", not {backend!r}')


def select(backend: str, *operands: Tensor) -> RowOperations:
    if backend == "triton":
        raise NotImplementedError("the Triton kernels are not written yet")
    return _torch_rows
