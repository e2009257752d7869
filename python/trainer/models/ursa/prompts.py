"""How URSA reads a prompt: raw text, its first P ids, padded on the left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer

import tokenstream
from trainer.errors import UserError
from trainer.io.files import read_json
from trainer.models.family import MOTION_PREFIX
from trainer.models.pretrained import refusing, tokenizer_digest

_QWEN_PAD = "<|endoftext|>"


def motion_prefix(score: float | None) -> str:
    return "" if score is None else f"motion={score:.1f}, "


def has_motion_prefix(prompt: str) -> bool:
    return bool(MOTION_PREFIX.match(prompt))


def split_motion(prompt: str) -> tuple[str, str]:
    """Return a prompt's own motion prefix, which may be empty, and the rest."""
    end = found.end() if (found := MOTION_PREFIX.match(prompt)) else 0
    return prompt[:end], prompt[end:]


def with_motion(prompt: str, score: float | None) -> str:
    """Put the score before a prompt, unless it has its own."""
    return prompt if has_motion_prefix(prompt) else motion_prefix(score) + prompt


class Prompts(NamedTuple):
    texts: list[str]
    # [prompts, P]
    ids: torch.Tensor


class PromptTokenizer:
    def __init__(
        self, folder: Path, text_vocabulary: int, split_special_tokens: bool = True
    ) -> None:
        self._file, self._splits = folder / "tokenizer.json", split_special_tokens
        with refusing(f"{folder}: the tokenizer does not load"):
            if not self._file.exists():
                self._scratch = tempfile.TemporaryDirectory()
                self._file = Path(self._scratch.name) / "tokenizer.json"
                _qwen_tokenizer(folder).save(str(self._file))
            self._tokenizer = tokenizer = Tokenizer.from_file(str(self._file))
        pad = _pad_token(folder)
        if (pad_id := tokenizer.token_to_id(pad)) is None:
            raise UserError(f"{folder}: the pad token {pad!r} is not in the vocabulary.")
        self.pad_id: int = pad_id
        if (largest := max(tokenizer.get_vocab().values())) >= text_vocabulary:
            raise UserError(
                f"{folder} has token ids up to {largest}, but the transformer's lm_vocab_size is "
                f"{text_vocabulary}: they are not from the same model."
            )

    def fingerprint(self) -> str:
        return tokenizer_digest(self._tokenizer, self.pad_id)

    def options(self, length: int, motion_score: float | None) -> dict[str, Any]:
        """Return the arguments that make a stream tokenise as URSA does. See `ids_of`."""
        return {"prefix": motion_prefix(motion_score), **self._encoding(length)}

    def ids_of(self, batch: tokenstream.Batch) -> torch.Tensor:
        """Return the ids of a stream with `options`, where no prompt has two motion prefixes."""
        assert batch.input_ids is not None, "the stream has no tokenizer"
        ids = torch.from_numpy(batch.input_ids)
        if rows := [row for row, text in enumerate(batch.text) if has_motion_prefix(text)]:
            ids[rows] = self.encode([batch.text[row] for row in rows], ids.shape[1])
        return ids

    def first_prompts(self, stream: tokenstream.Stream) -> Prompts:
        """Read the first batch of an endless stream with `options`, without repeating a row."""
        ids = self.ids_of(batch := next(stream))[: stream.num_rows]
        texts = batch.text or self._tokenizer.decode_batch(ids.tolist())
        return Prompts(list(texts[: len(ids)]), ids)

    def encode(
        self, prompts: Sequence[str], length: int, motion_score: float | None = None
    ) -> torch.Tensor:
        texts = [with_motion(prompt, motion_score) for prompt in prompts]
        ids, _ = tokenstream.encode(texts, **self._encoding(length))
        return torch.from_numpy(ids)

    def are_cut(
        self, prompts: Sequence[str], length: int, motion_score: float | None = None
    ) -> list[bool]:
        """Return whether `encode` truncates each prompt."""
        texts = [with_motion(prompt, motion_score) for prompt in prompts]
        _, mask = tokenstream.encode(texts, **self._encoding(length + 1))
        return [bool(row.all()) for row in mask]

    def _encoding(self, length: int) -> dict[str, Any]:
        return {
            "tokenizer": self._file,
            "max_length": length,
            "padding_side": "left",
            "pad_id": self.pad_id,
            "split_special_tokens": self._splits,
        }


def _pad_token(folder: Path) -> str:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists() and (token := read_json(folder / name).get("pad_token")):
            return token["content"] if isinstance(token, dict) else token
    return _QWEN_PAD


def _qwen_tokenizer(folder: Path) -> Tokenizer:
    from transformers import Qwen2Tokenizer  # Slow to import, and seldom needed.

    if not all((folder / name).exists() for name in ("vocab.json", "merges.txt")):
        raise UserError(f"{folder} has neither tokenizer.json, nor vocab.json with merges.txt.")
    return Qwen2Tokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
