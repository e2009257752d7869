"""What a stream yields."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenstream import _native

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray


class LazyTexts(Sequence[str]):
    """Behaves as a list of strings, which are made when the first is read."""

    def __init__(self, texts: _native.Texts) -> None:
        self._texts = texts

    @cached_property
    def _list(self) -> list[str]:
        return self._texts.to_list()

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return self._list[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._list)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (LazyTexts, list, tuple)):
            return self._list == list(other)
        return NotImplemented

    def __repr__(self) -> str:
        return repr(self._list)

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        return list, (self._list,)


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's rows of one step. The arrays are the caller's to keep and to change.

    As a mapping it holds what a model takes: `input_ids`, `attention_mask` and the columns. Without
    ids, `row_ids` and `text` are in their place. `len` counts rows, not keys.
    """

    # Not a registered Mapping, which a DataLoader would turn into a dict.

    #: [B]: each row's position in the unshuffled, unfiltered source.
    row_ids: NDArray[np.int64]
    #: Empty when the main column holds token ids.
    text: Sequence[str]
    #: [B, length], with a tokenizer or a column of token ids; the mask is 0 on padding.
    input_ids: NDArray[np.int64] | None
    attention_mask: NDArray[np.int64] | None
    #: One [B] array for each name in `columns`. An integer list is one int64 array a row.
    #: And one for each name in `objects`, of bytes, str, numbers, lists, dicts or None.
    columns: dict[str, NDArray[Any]]
    _end: int
    #: The epoch in which this step begins, from 0. It is the same on all ranks.
    epoch: int = 0

    def __len__(self) -> int:
        return len(self.row_ids)

    def __getitem__(self, key: str) -> Any:
        return {"row_ids": self.row_ids, "text": self.text, **self._inputs}[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def keys(self) -> KeysView[str]:
        return self._inputs.keys()

    def values(self) -> ValuesView[Any]:
        return self._inputs.values()

    def items(self) -> ItemsView[str, Any]:
        return self._inputs.items()

    def get(self, key: str, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def to(self, device: str | int | torch.device, non_blocking: bool = False) -> dict[str, Any]:
        """The mapping as a dict: numbers as tensors on `device`, and the rest as lists."""
        import torch

        def moved(values: Any) -> Any:
            if not hasattr(values, "dtype") or values.dtype.hasobject:
                return list(values)
            return torch.from_numpy(values).to(device, non_blocking=non_blocking)

        return {key: moved(values) for key, values in self.items()}

    @property
    def _inputs(self) -> dict[str, Any]:
        if self.input_ids is None:
            return {"row_ids": self.row_ids, "text": self.text, **self.columns}
        return {**self.columns, "input_ids": self.input_ids, "attention_mask": self.attention_mask}
