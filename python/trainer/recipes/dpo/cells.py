"""A tensor in a table's cell: the bytes of `torch.save`, or nested lists of numbers."""

import io
import struct
import sys
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_ZIP = b"PK\x03\x04"
# A ZIP member's own header ends with the lengths of the name and padding that precede its data.
_MEMBER_HEADER = struct.Struct("<26xHH")
_MOST_LAYOUTS = 256


def encode_tensor(tensor: Tensor) -> bytes:
    file = io.BytesIO()
    # A view would be saved with all of its storage.
    torch.save(tensor.cpu().clone(memory_format=torch.contiguous_format), file)
    return file.getvalue()


class TensorDecoder:
    """Nothing in a cell is ever executed: only torch's restricted loader reads its pickle.

    That pickle gives the type, shape and strides, and so repeats from row to row. Once it has been
    read, a cell with the same one is viewed in place, without the loader's time or its copy.
    """

    def __init__(self) -> None:
        self._layouts: dict[bytes, tuple[torch.dtype, tuple]] = {}

    def __call__(self, cell: object) -> Tensor:
        """A tensor not to write to. Raises ValueError with what the cell is instead."""
        if isinstance(cell, list):
            return _from_lists(cell)
        if not isinstance(cell, bytes) or not cell.startswith(_ZIP):
            raise ValueError(f"it holds {cell!r:.40}, not torch.save's bytes or lists of numbers")
        parts = _pickle_and_storage(cell)
        if parts and parts[0] in self._layouts:
            dtype, view = self._layouts[parts[0]]
            with suppress(ValueError, RuntimeError), warnings.catch_warnings(action="ignore"):
                return torch.frombuffer(parts[1], dtype=dtype).as_strided(*view)
        tensor = _load(cell)
        if parts and len(self._layouts) < _MOST_LAYOUTS and not tensor.is_neg():
            view = (tensor.shape, tensor.stride(), tensor.storage_offset())
            self._layouts[parts[0]] = (tensor.dtype, view)
        return tensor


def _pickle_and_storage(cell: bytes) -> tuple[bytes, memoryview] | None:
    """None for any archive but the usual one, which leaves the verdict to torch."""
    with suppress(Exception), zipfile.ZipFile(io.BytesIO(cell)) as archive:
        storage = archive.getinfo("archive/data/0")
        is_stored = all(part.compress_type == zipfile.ZIP_STORED for part in archive.infolist())
        if is_stored and archive.read("archive/byteorder").decode() == sys.byteorder:
            lengths = _MEMBER_HEADER.unpack_from(cell, storage.header_offset)
            start = storage.header_offset + _MEMBER_HEADER.size + sum(lengths)
            return archive.read("archive/data.pkl"), memoryview(cell)[start:][: storage.file_size]
    return None


def _load(cell: bytes) -> Tensor:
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
