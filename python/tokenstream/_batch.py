"""The batches that a stream yields."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, KeysView, Sequence, ValuesView
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import _native

if TYPE_CHECKING:
    import torch

_IGNORED = -100


class LazyTexts(Sequence[str]):
    """A sequence of strings that are built only when the first is read."""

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
    """One rank's rows of one step. The caller owns the arrays, and may keep or change them.

    A batch is also a mapping of a model's inputs: `input_ids`, `attention_mask`, any `labels` and
    the columns. A packed one has what keeps its documents apart in place of the mask.
    Without ids, it has `row_ids` and `text` in their place. `len` counts rows, not keys.
    """

    # Not a registered Mapping, which a DataLoader would turn into a dict.

    #: [B]: each row's position in the unshuffled, unfiltered source; if packed, each document's.
    row_ids: NDArray[np.int64]
    #: Empty when the main column holds token ids, or the rows are packed.
    text: Sequence[str]
    #: [B, length], with a tokenizer or a column of token ids; the mask is 0 on padding.
    input_ids: NDArray[np.int64] | None
    attention_mask: NDArray[np.int64] | None
    #: One [B] array for each name in `columns`. An integer list is one int64 array a row.
    #: And one for each name in `objects`, of bytes, str, numbers, lists, dicts or None.
    columns: dict[str, NDArray[Any]]
    #: The position after this step, and the packed rows past it.
    _end: tuple[int, int]
    #: The epoch in which this step begins, from 0. It is the same on all ranks.
    epoch: int = 0
    #: With `labels` or `pack`: `input_ids`, unshifted, with -100 where nothing is to be predicted.
    labels: NDArray[np.int64] | None = None
    #: With `pack`: each id's place in its document.
    position_ids: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.row_ids if self.input_ids is None else self.input_ids)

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
        """Return the mapping as a dict: numbers as tensors on `device`, and the rest as lists."""
        import torch

        def moved(values: Any) -> Any:
            if isinstance(values, int):
                return values
            if not hasattr(values, "dtype") or values.dtype.hasobject:
                return list(values)
            return torch.from_numpy(values).to(device, non_blocking=non_blocking)

        return {key: moved(values) for key, values in self.items()}

    @property
    def _inputs(self) -> dict[str, Any]:
        if self.input_ids is None:
            return {"row_ids": self.row_ids, "text": self.text, **self.columns}
        inputs = {**self.columns, "input_ids": self.input_ids}
        if self.labels is not None:
            inputs["labels"] = self.labels
        if self.position_ids is None:
            return inputs | {"attention_mask": self.attention_mask}
        return inputs | _kept_apart(self.position_ids)


def labels_of(ids: NDArray[np.int64], is_predicted: NDArray[Any]) -> NDArray[np.int64]:
    return np.where(is_predicted, ids, _IGNORED)


def _kept_apart(position_ids: NDArray[np.int64]) -> dict[str, Any]:
    """Return the arguments with which transformers attends only within each document."""
    edges = np.append(np.flatnonzero(position_ids == 0), position_ids.size).astype(np.int32)
    return {
        # It finds the documents from these only if it has neither a mask nor a cache,
        "position_ids": position_ids,
        "use_cache": False,
        # and with FlashAttention only in a batch of one row.
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), edges),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(np.diff(edges).max(initial=0))),
    }
