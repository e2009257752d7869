"""Documents as ids, with the characters that each id came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from trainer.errors import UserError


class TextTokenizer:
    """A document is the tokenizer's usual opening tokens, its text, and the end token.

    Text that spells a special token stays text.
    """

    def __init__(self, folder: Path) -> None:
        try:
            self.library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._plain = plain = Tokenizer.from_str(self.library.backend_tokenizer.to_str())
        except Exception as error:  # Each tokenizer class fails in its own way.
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"{folder} has no tokenizer that gives offsets: {cause}") from None
        plain.no_padding()
        plain.no_truncation()
        plain.encode_special_tokens = True
        # Without any files, transformers makes up a tokenizer of special tokens alone.
        if set(plain.get_vocab()) <= set(self.library.all_special_tokens):
            raise UserError(f"{folder} has no tokenizer. Save one there, with save_pretrained.")
        if self.library.eos_token_id is None:
            raise UserError(f"{folder}: the tokenizer has no eos_token, which ends each document.")
        self.end: int = self.library.eos_token_id
        example = plain.encode("a")
        added = [sequence is None for sequence in example.sequence_ids]
        self.opening: list[int] = example.ids[: added.index(False)] if False in added else []
        # It would trim the offsets of spaces to nothing.
        plain.post_processor = None

    @property
    def ids_for_text(self) -> int:
        """One more than the largest id that a document can hold."""
        special = {
            i for i, token in self._plain.get_added_tokens_decoder().items() if token.special
        }
        return 1 + max(self.end, *self.opening, *set(self._plain.get_vocab().values()) - special)

    @property
    def digits(self) -> dict[int, int]:
        """The value of each token that is one ASCII digit, by its id."""
        found = {self._plain.token_to_id(str(value)): value for value in range(10)}
        return {token: value for token, value in found.items() if token is not None}

    def lengths(self, texts: Sequence[str]) -> list[int]:
        encodings = self._plain.encode_batch_fast(list(texts))
        return [len(self.opening) + len(encoding) + 1 for encoding in encodings]

    def document(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ids [L], and half-open ranges of characters [L, 2], which are empty for added tokens."""
        encoding = self._plain.encode(text)
        offsets = [(0, 0)] * len(self.opening) + encoding.offsets + [(0, 0)]
        return np.array([*self.opening, *encoding.ids, self.end]), np.array(offsets)

    def prompt(self, text: str) -> list[int]:
        """An empty prompt starts where another document ended."""
        return [*self.opening, *self._plain.encode(text).ids] or [self.end]

    def decode(self, ids: Sequence[int]) -> str:
        return self._plain.decode(list(ids))
