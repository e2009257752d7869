"""Documents as ids, with the characters that each id came from."""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import tokenstream
from trainer.errors import UserError
from trainer.models.pretrained import refusing, tokenizer_digest

_SHORT_TEXT = 4096


class TextTokenizer:
    """A document is the tokenizer's usual opening tokens, its text, and the end token.

    Text that spells a special token stays text.
    """

    def __init__(self, folder: Path) -> None:
        with refusing(f"{folder} has no tokenizer that gives offsets"):
            self.library: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._plain = plain = Tokenizer.from_str(self.library.backend_tokenizer.to_str())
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
        added_tokens = plain.get_added_tokens_decoder().items()
        self._special_ids = {number for number, token in added_tokens if token.special}

    def fingerprint(self) -> str:
        return tokenizer_digest(self._plain, self.opening, self.end)

    @property
    def ids_for_text(self) -> int:
        """One more than the largest id that a document can hold."""
        ordinary = set(self._plain.get_vocab().values()) - self._special_ids
        return 1 + max(self.end, *self.opening, *ordinary)

    @property
    def digits(self) -> dict[int, int]:
        """The value of each token that is one ASCII digit, by its id."""
        found = {self._plain.token_to_id(str(value)): value for value in range(10)}
        return {token: value for token, value in found.items() if token is not None}

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """Of each `document`, through tokenstream's faster tokenizer, which gives no offsets."""
        counts = np.zeros(len(texts), dtype=np.int64)
        # It pads to the longest text, so like lengths go together.
        groups: dict[int, list[int]] = defaultdict(list)
        for number, text in enumerate(texts):
            groups[(len(text) // _SHORT_TEXT).bit_length()].append(number)
        options: Any = {"max_length": None, "pad_id": self.end, "split_special_tokens": True}
        for members in groups.values():
            group = [texts[number] for number in members]
            _, mask = tokenstream.encode(group, tokenizer=self._file.name, **options)
            counts[members] = mask.sum(1)
        return (counts + len(self.opening) + 1).tolist()

    @cached_property
    def _file(self) -> IO[bytes]:
        """The folder may have no tokenizer.json, or one that transformers amends as it loads."""
        file = tempfile.NamedTemporaryFile(suffix=".json")  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._plain.save(file.name, pretty=False)
        return file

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
