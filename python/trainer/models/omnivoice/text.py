"""The text that precedes the audio: its markers, its tidying and its tokens."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig

from trainer.errors import UserError
from trainer.models.omnivoice.config import is_checkpoint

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


def style_string(language: str | None, instruction: str | None, denoise: bool) -> str:
    """What is absent is spelt `None`."""
    style = f"<|lang_start|>{language}<|lang_end|><|instruct_start|>{instruction}<|instruct_end|>"
    return "<|denoise|>" * denoise + style


def text_string(text: str) -> str:
    return f"<|text_start|>{text}<|text_end|>"


def spoken_text(target: str, reference: str | None) -> str:
    """For sampling. Training takes texts as they are."""
    joined = f"{reference.strip()} {target.strip()}" if reference else target.strip()
    return _SPACE_BESIDE_CHINESE.sub("", re.sub(r"[ \t]+", " ", joined.translate(_PLAIN)))


class TextTokenizer:
    """A backbone's tokenizer, with the markers and a pad token added if it lacks them."""

    def __init__(self, folder: Path) -> None:
        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer.json.")
        # transformers would warn of a model type that it does not know.
        config = PreTrainedConfig() if is_checkpoint(folder) else None
        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False
            )
        except Exception as error:  # tokenizers raises a bare Exception.
            raise UserError(f"{folder}: the tokenizer cannot be loaded: {error}") from None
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

    def __len__(self) -> int:
        return len(self.library)

    def encode(self, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
        distinct = list(set(texts))
        encoded = self._backend.encode_batch_fast(distinct, add_special_tokens=add_special_tokens)
        ids = {text: encoding.ids for text, encoding in zip(distinct, encoded, strict=True)}
        return [ids[text] for text in texts]

    def encode_with_tags_apart(self, text: str) -> list[int]:
        """A tag such as `[laughter]` gets the same ids whatever stands beside it."""
        pieces = _TAG.split(text)
        return [id for ids in self.encode(pieces, len(pieces) == 1) for id in ids]
