"""Estimate a text's duration, and fill in that many masked frames, most certain cells first."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.models.library import LibraryNetwork
from trainer.models.omnivoice.inputs import (
    Codes,
    Sample,
    TextTokenizer,
    collate,
    marked_style,
    spoken_text,
)
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.settings import SamplerSettings

_SAMPLED_SHARE_OF_IDS = 0.1
# Without a reference: about 14 Latin letters per second, at 25 frames per second.
_USUAL_FRAMES_PER_LETTER = 25 / 14
_SHORT = 50


@dataclass(frozen=True)
class Reference:
    """Speech whose voice is to be continued."""

    text: str
    codes: Codes


@dataclass(frozen=True)
class Prompt:
    text: str
    frames: int
    language: str | None = None
    instruction: str | None = None
    reference: Reference | None = None


def reveal_counts(cells: int, steps: int, shift: float) -> list[int]:
    # In fp32, as in OmniVoice: the rounding decides a count that is nearly whole.
    even = torch.linspace(0, 1, steps + 1)
    times = (shift * even / (1 + (shift - 1) * even)).tolist()
    counts: list[int] = []
    for step in range(steps - 1):
        counts.append(min(cells - sum(counts), math.ceil(cells * (times[step + 1] - times[step]))))
    return [*counts, cells - sum(counts)]


class Sampler:
    def __init__(
        self, network: LibraryNetwork, tokenizer: TextTokenizer, settings: SamplerSettings
    ) -> None:
        self._network, self._tokenizer, self._settings = network, tokenizer, settings
        self._audio = network.model.audio

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], seed: int, first: int = 0) -> list[Codes]:
        """Return codes [C, T] for each prompt, with noise keyed by its index from `first`."""
        settings, audio = self._settings, self._audio
        targets = [
            np.full((audio.num_audio_codebook, prompt.frames), audio.audio_mask_id, np.int64)
            for prompt in prompts
        ]
        prefixes = [self.prefix(prompt) for prompt in prompts]
        counts = [reveal_counts(t.size, settings.num_step, settings.t_shift) for t in targets]
        for step in range(settings.num_step):
            for number, guided in enumerate(self._log_probabilities(prefixes, targets)):
                draws = Draws(seed, first + number, range(step, step + 1))
                self._reveal(targets[number], guided, counts[number][step], draws)
        return targets

    def prefix(self, prompt: Prompt) -> Sample:
        """Return the text and the reference codes that precede the target frames."""
        reference, tokenizer = prompt.reference, self._tokenizer
        denoises = self._settings.denoise and reference is not None
        [style] = tokenizer.encode([marked_style(prompt.language, prompt.instruction, denoises)])
        text = spoken_text(prompt.text, reference.text if reference else None)
        silence = np.empty((self._audio.num_audio_codebook, 0), np.int64)
        return Sample(
            style + tokenizer.encode_with_tags_apart(text),
            reference.codes if reference else silence,
        )

    def _log_probabilities(self, prefixes: list[Sample], targets: list[Codes]) -> list[Tensor]:
        """Return guided log-probabilities [C, T, V] per target, from one unpadded pack."""
        scale, frames = self._settings.guidance_scale, [target.shape[1] for target in targets]
        samples = [
            Sample(prefix.text_ids, np.concatenate([prefix.codes, target], axis=1))
            for prefix, target in zip(prefixes, targets, strict=True)
        ]
        samples += [Sample([], target) for target in targets if scale]
        is_target = [
            torch.arange(len(sample)) >= len(sample) - frames[number % len(frames)]
            for number, sample in enumerate(samples)
        ]
        inputs = collate([samples], self._tokenizer.pad_id)
        logits = self._network(OmniVoice.logits, inputs, "sdpa", torch.cat(is_target)[None])
        guided = logits.log_softmax(-1)
        if scale:
            conditional, unconditional = guided.chunk(2)
            guided = (conditional + scale * (conditional - unconditional)).log_softmax(-1)
        # Ids from the mask's up are not codes.
        return list(guided[..., : self._audio.audio_mask_id].transpose(0, 1).split(frames, dim=1))

    def _reveal(self, target: Codes, guided: Tensor, count: int, draws: Draws) -> None:
        settings = self._settings
        scores, candidates = (part.cpu() for part in guided.max(-1))
        if settings.class_temperature:
            kept = math.ceil(_SAMPLED_SHARE_OF_IDS * self._audio.audio_vocab_size)
            top, ids = (part.cpu() for part in guided.topk(min(kept, guided.shape[-1])))
            noisy = top / settings.class_temperature + _gumbel(draws, "code", top.shape)
            candidates = ids.gather(-1, noisy.argmax(-1, keepdim=True))[..., 0]
        scores = scores - settings.layer_penalty_factor * torch.arange(len(scores))[:, None]
        if settings.position_temperature:
            scores = scores / settings.position_temperature + _gumbel(draws, "cell", scores.shape)
        masked = np.flatnonzero(target == self._audio.audio_mask_id)
        cells = masked[scores.flatten()[masked].topk(count).indices.numpy()]
        target.flat[cells] = candidates.flatten().numpy()[cells]


def _gumbel(draws: Draws, purpose: str, shape: torch.Size) -> Tensor:
    uniform = torch.from_numpy(draws.uniform(purpose, *shape)[0]).clamp(min=2.0**-54)
    return -(-uniform.log()).log()


def estimate_frames(text: str, reference: Reference | None) -> int:
    pace = _USUAL_FRAMES_PER_LETTER
    if reference and (letters := _letters(reference.text)):
        pace = reference.codes.shape[1] / letters
    estimate = pace * _letters(text)
    # Short phrases are spoken more slowly.
    return max(1, int(_SHORT * (estimate / _SHORT) ** (1 / 3) if estimate < _SHORT else estimate))


def _letters(text: str) -> float:
    """Return the time that a text takes to say, in Latin letters."""
    return sum(map(_weight, text))


def _weight(character: str) -> float:
    if character.isspace():
        return 0.2
    kind = unicodedata.category(character)[0]
    if kind == "L":
        return 3.0 if unicodedata.east_asian_width(character) == "W" else 1.0
    return {"N": 3.5, "P": 0.5, "S": 0.5}.get(kind, 0.0)
