"""Loading tokenizers, choosing their padding, and tokenising outside a stream."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._checks import PathLike
from tokenstream._errors import MissingFileError, SettingsError, TokenizerError

_USUAL_PADS = ("<pad>", "[PAD]", "<|pad|>", "<|endoftext|>", "<|end_of_text|>", "</s>")


@dataclass
class Padding:
    length: int | None
    side: str
    pad_id: int | None
    add_special_tokens: bool

    def __post_init__(self) -> None:
        self.length = check.optional_integer("max_length", self.length)
        check.choice("padding_side", self.side, ("left", "right"))
        self.pad_id = check.optional_integer("pad_id", self.pad_id, least=-(2**31))
        self.add_special_tokens = check.flag("add_special_tokens", self.add_special_tokens)


class Tokenizer:
    def __init__(self, path: Path, contents: bytes, split_special_tokens: bool) -> None:
        self.path, self.splits_special_tokens = path, split_special_tokens
        self._contents = contents
        try:
            self.native = _native.Tokenizer(contents, split_special_tokens)
        except TokenizerError as error:
            raise TokenizerError(f"{path} is not a usable tokenizer.json: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _parse, (self.path, self._contents, self.splits_special_tokens)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what decides the ids, which ignores how the file is formatted."""
        whole = json.loads(self._contents)
        parts = {key: whole.get(key) for key in ("added_tokens", "normalizer", "pre_tokenizer")}
        model = {key: value for key, value in whole["model"].items() if value and key != "type"}
        merges = model.pop("merges", [])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        return hashlib.sha256(
            json.dumps([parts, model, merges], sort_keys=True).encode()
        ).hexdigest()

    def complete(self, padding: Padding) -> Padding:
        """Fill in the pad id, and check that `padding` leaves room for the special tokens."""
        specials = self.native.special_count() if padding.add_special_tokens else 0
        if padding.length is not None and padding.length < specials:
            raise SettingsError(
                f"max_length={padding.length} cannot hold {specials} special tokens"
            )
        for pad_id in (padding.pad_id, self.native.pad_id()):
            if pad_id is not None:
                return replace(padding, pad_id=pad_id)
        for token in (*self._declared("pad_token"), *_USUAL_PADS, *self._declared("eos_token")):
            if (pad_id := self.native.token_id(token)) is not None:
                return replace(padding, pad_id=pad_id)
        raise TokenizerError(f"{self.path} has no pad token; set pad_id")

    def _declared(self, role: str) -> Iterator[str]:
        """Yield the tokens that transformers' files beside this one give `role`."""
        for path in map(self.path.with_name, ("tokenizer_config.json", "special_tokens_map.json")):
            try:
                token = json.loads(path.read_bytes()).get(role) if path.is_file() else None
            except (OSError, ValueError, AttributeError) as error:
                raise TokenizerError(f"{path}: cannot read the pad token ({error})") from None
            if token:
                yield token["content"] if isinstance(token, dict) else token


@lru_cache(maxsize=4)
def _parse(path: Path, contents: bytes, split_special_tokens: bool) -> Tokenizer:
    return Tokenizer(path, contents, split_special_tokens)


def load_tokenizer(location: PathLike, split_special_tokens: bool = False) -> Tokenizer:
    """Load a `tokenizer.json`, or the one in a folder."""
    if not isinstance(location, (str, os.PathLike)):
        raise SettingsError(
            f"tokenizer must be the path of a tokenizer.json, not a {type(location).__name__}; "
            "`save_pretrained(folder)` writes one"
        )
    path = Path(location).expanduser().absolute()
    path = path / "tokenizer.json" if path.is_dir() else path
    splits = check.flag("split_special_tokens", split_special_tokens)
    try:
        return _parse(path, path.read_text(encoding="utf-8-sig").encode(), splits)
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not a usable tokenizer.json: {error}") from None
    except FileNotFoundError:
        hint = "for a Hugging Face id, pass the path that `hf download ID tokenizer.json` prints"
        raise MissingFileError(f"{path}: no such tokenizer file; {hint}") from None
    except OSError as error:
        raise TokenizerError(f"{path}: {error.strerror}") from None


def encode(
    texts: Iterable[str],
    *,
    tokenizer: PathLike,
    max_length: int | None,
    padding_side: str = "right",
    pad_id: int | None = None,
    add_special_tokens: bool = False,
    split_special_tokens: bool = False,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Tokenise texts as a stream would, and return their `input_ids` and `attention_mask`."""
    if isinstance(texts, str):
        raise SettingsError("texts must be a list of strings, not one string")
    loaded = load_tokenizer(tokenizer, split_special_tokens)
    padding = loaded.complete(Padding(max_length, padding_side, pad_id, add_special_tokens))
    texts = [check.text("each of texts", text) for text in texts]
    try:
        return loaded.native.encode_padded(texts, json.dumps(asdict(padding)))
    except UnicodeEncodeError as error:
        raise TokenizerError(f"a text is not valid Unicode: {error}") from None
