"""Turn texts, labels and codes into the model's batches."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedConfig

from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.models.document_attention import PADDING
from trainer.models.omnivoice.settings import ProcessorSettings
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
NO_LABEL = -100
Codes = NDArray[np.int64]


def marked_style(language: str | None, instruction: str | None, denoise: bool) -> Marked:
    """Mark up the language and the instruction. An absent one is spelt `None`."""
    start, middle = "<|denoise|>" * denoise + "<|lang_start|>", "<|lang_end|><|instruct_start|>"
    return start, str(language), middle, str(instruction), "<|instruct_end|>"


def marked_text(text: str) -> Marked:
    return "<|text_start|>", text, "<|text_end|>"


def spoken_text(target: str, reference: str | None) -> str:
    """Join and tidy the texts for sampling. Training takes texts as they are."""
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
        """Encode a marked text, so that a tag such as `[laughter]` always gets the same ids."""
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


@dataclass(frozen=True)
class Sample:
    text_ids: Sequence[int]
    #: [C, T], with the mask id in the cells to predict.
    codes: Codes
    labels: Codes | None = None

    def __len__(self) -> int:
        return len(self.text_ids) + self.codes.shape[1]


@dataclass(frozen=True)
class Inputs:
    #: [B, C, L]. A text position has its id in every codebook's row.
    input_ids: Tensor
    labels: Tensor
    #: [B, L]
    audio_mask: Tensor
    position_ids: Tensor
    document_ids: Tensor

    def label_counts(self) -> Tensor:
        return (self.labels != NO_LABEL).sum((0, 2))

    def document_lengths(self) -> list[int]:
        rows = (row[row != PADDING].bincount().tolist() for row in self.document_ids)
        return [length for row in rows for length in row]


def collate(rows: Sequence[Sequence[Sample]], pad_id: int, length: int | None = None) -> Inputs:
    """Lay each row's samples end to end, and pad to `length` or else to the longest row."""
    length = length or max(sum(map(len, row)) for row in rows)
    shape = (len(rows), len(rows[0][0].codes), length)
    input_ids, labels = np.full(shape, pad_id, np.int64), np.full(shape, NO_LABEL, np.int64)
    audio_mask = np.zeros((len(rows), length), np.bool_)
    position_ids = np.zeros((len(rows), length), np.int64)
    document_ids = np.full((len(rows), length), PADDING, np.int32)
    for row, samples in enumerate(rows):
        start = 0
        for document, sample in enumerate(samples):
            audio, end = start + len(sample.text_ids), start + len(sample)
            input_ids[row, :, start:audio] = sample.text_ids
            input_ids[row, :, audio:end] = sample.codes
            if sample.labels is not None:
                labels[row, :, audio:end] = sample.labels
            audio_mask[row, audio:end] = True
            position_ids[row, start:end] = np.arange(len(sample))
            document_ids[row, start:end] = document
            start = end
    arrays = (input_ids, labels, audio_mask, position_ids, document_ids)
    return Inputs(*map(torch.from_numpy, arrays))


@dataclass(frozen=True)
class Utterance:
    frames: int
    text: str
    language: str | None = None
    instruction: str | None = None
    pinyin: str | None = None
    #: The frames before it are deliberately noisy.
    clean_start: int | None = None

    @classmethod
    def from_label(cls, label: Mapping[str, Any], frames: int) -> "Utterance":
        """Read a label, or raise a ValueError for a field of the wrong type."""
        # A table that went through pandas has NaN for what is absent.
        label = {k: v for k, v in label.items() if not (isinstance(v, float) and math.isnan(v))}
        texts = {key: label.get(key) for key in ("language_id", "instruct", "text_pinyin")}
        for key, value in texts.items():
            if not isinstance(value, str | None):
                raise ValueError(f"{key} must be text or null, not {value!r}")
        start = label.get("clean_start_token_idx")
        if isinstance(start, str) and start.strip().isdecimal():
            start = int(start)
        if start is not None and (isinstance(start, bool) or start not in range(frames + 1)):
            raise ValueError(
                f"clean_start_token_idx must be from 0 to its {frames} frames, not {start!r}"
            )
        language, instruction, pinyin = texts.values()
        clean_start = None if start is None else int(start)
        return cls(frames, label["text"], language, instruction, pinyin, clean_start)


@dataclass(frozen=True)
class Conditions:
    """What decides a sample's length. It needs no codes, so batches are planned from these."""

    draws: Draws
    frames: int
    text_ids: list[int]
    prompt_frames: int
    mask_ratio: float

    def __len__(self) -> int:
        return len(self.text_ids) + self.frames


class Processor:
    def __init__(self, settings: ProcessorSettings, tokenizer: TextTokenizer, mask_id: int) -> None:
        self._settings, self._tokenizer, self._mask_id = settings, tokenizer, mask_id

    def conditions(
        self, utterances: Sequence[Utterance], seed: int, keys: Sequence[int]
    ) -> list[Conditions]:
        """Draw each sample's conditions, which depend only on the seed and its key."""
        draws = [Draws(seed, key, range(1)) for key in keys]
        chosen = [self._choose(*pair) for pair in zip(utterances, draws, strict=True)]
        ids = iter(self._tokenizer.encode([text for texts, *_ in chosen for text in texts]))
        return [
            Conditions(own, one.frames, [id for _ in texts for id in next(ids)], prompt, ratio)
            for own, one, (texts, prompt, ratio) in zip(draws, utterances, chosen, strict=True)
        ]

    def sample(self, conditions: Conditions, codes: Codes) -> Sample:
        masked = conditions.draws.chance("masked cells", conditions.mask_ratio, *codes.shape)[0]
        masked[:, : conditions.prompt_frames] = False
        inputs, labels = np.where(masked, self._mask_id, codes), np.where(masked, codes, NO_LABEL)
        return Sample(conditions.text_ids, inputs, labels)

    def _choose(self, utterance: Utterance, draws: Draws) -> tuple[list[Marked], int, float]:
        """Draw the strings to tokenise, the prompt's frames, and the share of the rest to mask."""
        settings, denoises = self._settings, utterance.clean_start is not None
        numbers = draws.uniform("conditions", 7)[0].tolist()
        drop, prompt, language, instruct, only_instruct, pinyin, mask = numbers
        mask_ratio = _between(settings.mask_ratio_range, mask)
        if drop < settings.drop_cond_ratio and not denoises:
            return [], 0, mask_ratio

        instructs = instruct < settings.instruct_ratio
        if utterance.clean_start is not None:
            prompt_frames = utterance.clean_start
        elif instructs and only_instruct < settings.only_instruct_ratio:
            prompt_frames = 0
        else:
            prompt_frames = int(utterance.frames * _between(settings.prompt_ratio_range, prompt))
        style = marked_style(
            utterance.language if language < settings.language_ratio else None,
            utterance.instruction if instructs else None,
            denoises,
        )
        text = (pinyin < settings.use_pinyin_ratio and utterance.pinyin) or utterance.text
        return [style, marked_text(text)], prompt_frames, mask_ratio


def _between(bounds: tuple[float, float], uniform: float) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * uniform
