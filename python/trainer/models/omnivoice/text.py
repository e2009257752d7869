"""The text that precedes the audio: its markers, its tidying and its tokens."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Encoding, Tokenizer
from transformers import AutoTokenizer, PreTrainedConfig

from trainer.errors import UserError
from trainer.models.pretrained import config_in, refusing, tokenizer_digest

MARKERS = [
    "<|denoise|>",
    "<|lang_start|>",
    "<|lang_end|>",
    "<|instruct_start|>",
    "<|instruct_end|>",
    "<|text_start|>",
    "<|text_end|>",
]
_TAG = re.compile(r"(\[[a-z]+(?:-[a-z]+)*\])")
_SPACE_BESIDE_CHINESE = re.compile(r"(?<=[\u4e00-\u9fff])\s+|\s+(?=[\u4e00-\u9fff])")
_PLAIN = str.maketrans({"（": "(", "）": ")", "\r": None, "\n": None})

# A string in parts. Markers are at the even places, and a user's texts at the odd ones.
Marked = tuple[str, ...]


def marked_style(language: str | None, instruction: str | None, denoise: bool) -> Marked:
    """What is absent is spelt `None`."""
    start, middle = "<|denoise|>" * denoise + "<|lang_start|>", "<|lang_end|><|instruct_start|>"
    return start, str(language), middle, str(instruction), "<|instruct_end|>"


def marked_text(text: str) -> Marked:
    return "<|text_start|>", text, "<|text_end|>"


def spoken_text(target: str, reference: str | None) -> str:
    """For sampling. Training takes texts as they are."""
    joined = f"{reference.strip()} {target.strip()}" if reference else target.strip()
    return _SPACE_BESIDE_CHINESE.sub("", re.sub(r"[ \t]+", " ", joined.translate(_PLAIN)))


class TextTokenizer:
    """A backbone's tokenizer, with the markers and a pad token added if it lacks them."""

    def __init__(self, folder: Path, split_special_tokens: bool = True) -> None:
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json.")
        # transformers would warn of a model type that it does not know.
        config = PreTrainedConfig() if "llm_config" in config_in(folder) else None
        with refusing(f"{folder}: the tokenizer cannot be loaded"):
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        known = tokenizer.get_vocab()
        if missing := [marker for marker in MARKERS if marker not in known]:
            tokenizer.add_special_tokens(
                {"extra_special_tokens": missing}, replace_extra_special_tokens=False
            )
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UserError(f"{folder}: the tokenizer has neither a pad_token nor an eos_token.")
        self.library = tokenizer
        self.pad_id: int = tokenizer.pad_token_id
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._plain = Tokenizer.from_str(self._backend.to_str())
        self._plain.add_special_tokens(MARKERS)
        self._plain.encode_special_tokens = True
        added = self._plain.get_added_tokens_decoder().values()
        self._kept_as_text = [t.content for t in added if t.special and split_special_tokens]

    def __len__(self) -> int:
        return len(self.library)

    def fingerprint(self) -> str:
        return tokenizer_digest(self._backend, self.pad_id, self._backend.encode("").ids)

    def encode(self, strings: Sequence[Marked], add_special_tokens: bool = True) -> list[list[int]]:
        distinct = list(set(strings))
        joined = ["".join(parts) for parts in distinct]
        encoded = self._backend.encode_batch_fast(joined, add_special_tokens=add_special_tokens)
        ids = {parts: encoding.ids for parts, encoding in zip(distinct, encoded, strict=True)}
        # Only where it matters: some tokenizers put a space before a part that stands alone.
        for parts in distinct:
            if any(token in text for text in parts[1::2] for token in self._kept_as_text):
                ids[parts] = self._encode_apart(parts, add_special_tokens)
        return [ids[parts] for parts in strings]

    def encode_with_tags_apart(self, text: str) -> list[int]:
        """Between its markers. A tag such as `[laughter]` gets the same ids wherever it stands."""
        (start, _, end), pieces = marked_text(text), _TAG.split(text)
        last = len(pieces) - 1
        strings = [(start * (n == 0), piece, end * (n == last)) for n, piece in enumerate(pieces)]
        return [id for ids in self.encode(strings, not last) for id in ids]

    def _encode_apart(self, parts: Marked, add_special_tokens: bool) -> list[int]:
        encodings = [
            (self._plain if place % 2 else self._backend).encode(part, add_special_tokens=False)
            for place, part in enumerate(parts)
        ]
        return self._backend.post_process(Encoding.merge(encodings), None, add_special_tokens).ids
