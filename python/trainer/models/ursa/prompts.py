"""How URSA reads a prompt: raw text, its first P ids, padded on the left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

import tokenstream
from trainer.errors import UserError
from trainer.io.files import read_json

_QWEN_PAD = "<|endoftext|>"
_QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def motion_prefix(score: float | None) -> str:
    return "" if score is None else f"motion={score:.1f}, "


class PromptTokenizer:
    def __init__(self, folder: Path, text_vocabulary: int) -> None:
        self._file = folder / "tokenizer.json"
        try:
            if self._file.exists():
                tokenizer = Tokenizer.from_file(str(self._file))
            else:
                tokenizer = _qwen_tokenizer(folder)
                self._scratch = tempfile.TemporaryDirectory()
                self._file = Path(self._scratch.name) / "tokenizer.json"
                tokenizer.save(str(self._file))
        except UserError:
            raise
        except Exception as error:  # The only type that tokenizers raises.
            raise UserError(f"{folder}: the tokenizer does not load: {error}") from None
        pad = _pad_token(folder)
        if (pad_id := tokenizer.token_to_id(pad)) is None:
            raise UserError(f"{folder}: the pad token {pad!r} is not in the vocabulary.")
        self.pad_id: int = pad_id
        if (largest := max(tokenizer.get_vocab().values())) >= text_vocabulary:
            raise UserError(
                f"{folder} has token ids up to {largest}, but the transformer's lm_vocab_size is "
                f"{text_vocabulary}: they are not from the same model."
            )

    def options(self, length: int, motion_score: float | None) -> dict[str, Any]:
        """The arguments that make a stream tokenise as upstream does."""
        return {"prefix": motion_prefix(motion_score), **self._padding(length)}

    def encode(
        self, prompts: Sequence[str], length: int, motion_score: float | None = None
    ) -> torch.Tensor:
        texts = [motion_prefix(motion_score) + prompt for prompt in prompts]
        ids, _ = tokenstream.encode(texts, **self._padding(length))
        return torch.from_numpy(ids)

    def _padding(self, length: int) -> dict[str, Any]:
        return {
            "tokenizer": self._file,
            "max_length": length,
            "padding_side": "left",
            "pad_id": self.pad_id,
        }


def _pad_token(folder: Path) -> str:
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists() and (token := read_json(folder / name).get("pad_token")):
            return token["content"] if isinstance(token, dict) else token
    return _QWEN_PAD


def _qwen_tokenizer(folder: Path) -> Tokenizer:
    """Those two files hold only the BPE model; the rest is what Qwen's tokenizer class adds."""
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocabulary.exists() and merges.exists()):
        raise UserError(f"{folder} has neither tokenizer.json, nor vocab.json with merges.txt.")
    tokenizer = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    for number, content in sorted(_added_tokens(folder).items()):
        tokenizer.add_tokens([AddedToken(content, normalized=False)])
        if tokenizer.token_to_id(content) != number:
            raise UserError(f"{folder}: the added token {content!r} cannot take id {number}.")
    if tokenizer.token_to_id(_pad_token(folder)) is None:
        tokenizer.add_special_tokens([_pad_token(folder)])
    return tokenizer


def _added_tokens(folder: Path) -> dict[int, str]:
    added: dict[int, str] = {}
    if (listed := folder / "added_tokens.json").exists():
        added |= {number: content for content, number in read_json(listed).items()}
    if (config := folder / "tokenizer_config.json").exists():
        described = read_json(config).get("added_tokens_decoder", {})
        added |= {int(number): token["content"] for number, token in described.items()}
    return added
