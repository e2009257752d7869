"""A tensor in a table's cell: the bytes of `torch.save`, or nested lists of numbers."""

import io

import numpy as np
import torch
from torch import Tensor

# torch.load would take anything else for one of its older formats.
_ZIP = b"PK\x03\x04"


def encode_tensor(tensor: Tensor) -> bytes:
    file = io.BytesIO()
    # A view would be saved with all of its storage.
    torch.save(tensor.cpu().clone(memory_format=torch.contiguous_format), file)
    return file.getvalue()


def decode_tensor(cell: object) -> Tensor:
    """Raises ValueError with what the cell is instead. Nothing in it is ever executed."""
    if isinstance(cell, list):
        return _from_lists(cell)
    if not isinstance(cell, bytes) or not cell.startswith(_ZIP):
        raise ValueError(f"it holds {cell!r:.40}, not torch.save's bytes or lists of numbers")
    try:
        loaded = torch.load(io.BytesIO(cell), map_location="cpu", weights_only=True)
    except Exception:  # Damage can raise anything, and torch's message advises an unsafe load.
        raise ValueError("it is damaged, or holds objects that are not safe to load") from None
    if not isinstance(loaded, Tensor):
        raise ValueError(f"it holds a {type(loaded).__name__}")
    is_plain = loaded.layout == torch.strided and loaded.is_cpu and not loaded.is_nested
    if not is_plain or loaded.is_quantized or loaded.is_complex():
        raise ValueError("it is not a dense array of real numbers")
    return loaded.detach()


def _from_lists(lists: list) -> Tensor:
    try:
        array = np.array(lists)
    except ValueError:
        raise ValueError("its lists differ in length") from None
    if array.dtype.kind not in "biuf":
        raise ValueError("its lists hold something other than numbers")
    return torch.from_numpy(array.astype(np.float32))
