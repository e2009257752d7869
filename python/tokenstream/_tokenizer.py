"""Loading tokenizers, choosing their padding, and tokenising outside a stream."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from tokenstream import _checks as check
from tokenstream import _native
from tokenstream._checks import PathLike
from tokenstream._errors import MissingFileError, SettingsError, TokenizerError
from tokenstream._remote import reaching

_USUAL_PADS = ("<pad>", "[PAD]", "<|pad|>", "<|endoftext|>", "<|end_of_text|>", "</s>")
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_FILE, _NEIGHBOURS = "tokenizer.json", ("tokenizer_config.json", "special_tokens_map.json")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)")


@runtime_checkable
class _OfTokenizers(Protocol):
    def to_str(self) -> str: ...


class _OfTransformers(Protocol):
    @property
    def backend_tokenizer(self) -> Any: ...


TokenizerLike: TypeAlias = PathLike | _OfTokenizers | _OfTransformers


@dataclass
class Padding:
    length: int | None
    side: str
    pad_id: int | None
    add_special_tokens: bool
    #: With it, rows are not padded, but joined, each ending with this id.
    eos_id: int | None = None

    def __post_init__(self) -> None:
        self.length = check.optional_integer("max_length", self.length)
        check.choice("padding_side", self.side, ("left", "right"))
        self.pad_id = check.optional_integer("pad_id", self.pad_id, least=-(2**31))
        self.add_special_tokens = check.flag("add_special_tokens", self.add_special_tokens)

    def for_packing(self, eos_id: int | None, tokenizer: "Tokenizer | None") -> Self:
        if (self.length or 0) < 2:
            raise SettingsError("pack needs max_length, the length of a row, of at least 2")
        if self.side != "right":
            raise SettingsError('pack pads on the right, so padding_side cannot be "left"')
        eos_id = check.optional_integer("eos_id", eos_id, least=0)
        if eos_id is None and tokenizer:
            eos_id = tokenizer.first_id(*tokenizer.declared("eos_token"), *_USUAL_ENDS)
        if eos_id is None:
            raise SettingsError("pack needs a tokenizer with an end-of-text token, or eos_id")
        return replace(self, eos_id=eos_id)


class Tokenizer:
    """A `tokenizer.json`, and what transformers keeps beside it."""

    def __init__(
        self, name: str, contents: bytes, split_special_tokens: bool, roles: Path | dict[str, Any]
    ) -> None:
        """`roles` is the folder of transformers' files, or the token that an object gave each."""
        self.name, self.splits_special_tokens = name, split_special_tokens
        self._contents, self._roles = contents, roles
        try:
            self.native = _parse(contents, split_special_tokens)
        except TokenizerError as error:
            raise TokenizerError(f"{name} is not a usable tokenizer.json: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.name, self._contents, self.splits_special_tokens, self._roles)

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
        tokens = (*self.declared("pad_token"), *_USUAL_PADS, *self.declared("eos_token"))
        for pad_id in (self.first_id(*tokens), padding.eos_id):
            if pad_id is not None:
                return replace(padding, pad_id=pad_id)
        raise TokenizerError(f"{self.name} has no pad token; set pad_id")

    def first_id(self, *tokens: str) -> int | None:
        """Return the id of the first of `tokens` that is in the vocabulary."""
        return next((n for n in map(self.native.token_id, tokens) if n is not None), None)

    def declared(self, role: str) -> Iterator[str]:
        """Yield the tokens that transformers gives `role`."""
        if isinstance(self._roles, dict):
            yield from filter(None, [self._roles[role]])
            return
        for path in map(self._roles.joinpath, _NEIGHBOURS):
            try:
                token = json.loads(path.read_bytes()).get(role) if path.is_file() else None
            except (OSError, ValueError, AttributeError) as error:
                raise TokenizerError(f"{path}: cannot read its {role} ({error})") from None
            if token:
                yield token["content"] if isinstance(token, dict) else token


_parse = lru_cache(maxsize=4)(_native.Tokenizer)


def load_tokenizer(given: TokenizerLike, split_special_tokens: bool = False) -> Tokenizer:
    """Load a `tokenizer.json`, the one in a folder or on the Hub, or a tokenizer object's."""
    splits = check.flag("split_special_tokens", split_special_tokens)
    if not isinstance(given, (str, os.PathLike)):
        return _of_object(given, splits)
    path = Path(given).expanduser().absolute()
    if isinstance(given, str) and _HUB_ID.fullmatch(given) and not os.path.lexists(path):
        path = _from_the_hub(given)
    path = path / _FILE if path.is_dir() else path
    try:
        contents = path.read_text(encoding="utf-8-sig").encode()
    except UnicodeDecodeError as error:
        raise TokenizerError(f"{path} is not a usable tokenizer.json: {error}") from None
    except FileNotFoundError:
        raise MissingFileError(f"{path}: no such tokenizer file") from None
    except OSError as error:
        raise TokenizerError(f"{path}: {error.strerror}") from None
    return Tokenizer(str(path), contents, splits, path.parent)


def _of_object(given: object, split_special_tokens: bool) -> Tokenizer:
    backend, kind = getattr(given, "backend_tokenizer", given), type(given).__name__
    if not isinstance(backend, _OfTokenizers):
        raise SettingsError(
            "tokenizer must be a path, a Hugging Face id, or an object that the tokenizers "
            f"library backs, not a {kind}"
        )
    roles = {role: getattr(given, role, None) for role in ("pad_token", "eos_token")}
    return Tokenizer(f"the {kind}", backend.to_str().encode(), split_special_tokens, roles)


def _from_the_hub(repository: str) -> Path:
    """Fetch a model's tokenizer into Hugging Face's own cache, which also serves offline."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    with reaching(f"the tokenizer {repository} is no file or folder here, and on the Hub"):
        folder = Path(hf_hub_download(repository, _FILE)).parent
        for name in _NEIGHBOURS:
            try:
                hf_hub_download(repository, name, revision=folder.name)
            except EntryNotFoundError:
                # Out of reach is not absent: the first may declare another end of text.
                if name == _NEIGHBOURS[0] and not try_to_load_from_cache(repository, name):
                    raise
    return folder


def encode(
    texts: Iterable[str],
    *,
    tokenizer: TokenizerLike,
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
