"""What a stream yields."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenstream import _native

if TYPE_CHECKING:
    import numpy as np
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
    """One rank's rows of one step. The arrays are the caller's to keep and to change."""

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

    def __len__(self) -> int:
        return len(self.row_ids)
