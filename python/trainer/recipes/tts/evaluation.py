"""Scores on the dev split."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.compute.world import World
from trainer.data.held_out import dealt
from trainer.models.document_attention import Kernel
from trainer.models.library import LibraryNetwork
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.processor import Utterance
from trainer.models.omnivoice.sampler import Prompt, Sampler
from trainer.recipes.tts.data import SpeechData, Window

_SAMPLED_AT_ONCE = 16


@torch.no_grad()
def masked_scores(
    network: LibraryNetwork, data: SpeechData, kernel: Kernel, world: World
) -> dict[str, Any]:
    """Score the whole dev split. Batching and ranks do not change the result."""
    audio = network.model.audio
    totals = torch.zeros(3, audio.num_audio_codebook, dtype=torch.float64)
    samples = dropped = 0

    def score(window: Window, batch: Sequence[list[int]]) -> Tensor:
        return network(OmniVoice.scores, world.each(lambda: window.load(*batch)), kernel)

    windows = data.dev_windows()
    while window := world.each(lambda: next(windows, None)):
        members = window.batches.members
        samples += sum(map(len, members))
        dropped += len(window.batches.dropped)
        totals = sum(dealt(members, 1, world, partial(score, window)), totals)
    losses, hits, counts = totals
    weights = torch.tensor(audio.audio_codebook_weights, dtype=torch.float64)
    losses = losses / counts.clamp(min=1)
    return {
        "samples": samples,
        "dropped_samples": dropped,
        "loss": (losses @ weights / weights.sum()).item(),
        "accuracy": (hits.sum() / counts.sum().clamp(min=1)).item(),
        "codebook_loss": losses.tolist(),
        "codebook_accuracy": (hits / counts.clamp(min=1)).tolist(),
    }


def sampler_accuracy(sampler: Sampler, data: SpeechData, count: int, world: World) -> float:
    """Return the share of codes that the sampler gets right from text and length alone."""
    samples = data.first_samples(count)

    def matches(places: range) -> list[NDArray[np.bool_]]:
        utterances, codes = zip(*(samples[place] for place in places), strict=True)
        sampled = sampler(list(map(prompt_of, utterances)), 0, places.start)
        return [ours == theirs for ours, theirs in zip(sampled, codes, strict=True)]

    grids = list(chain.from_iterable(dealt(range(len(samples)), _SAMPLED_AT_ONCE, world, matches)))
    return sum(int(grid.sum()) for grid in grids) / max(1, sum(grid.size for grid in grids))


def prompt_of(utterance: Utterance) -> Prompt:
    return Prompt(utterance.text, utterance.frames, utterance.language, utterance.instruction)


def as_metrics(scores: dict[str, Any]) -> dict[str, float]:
    metrics = {name: scores[name] for name in ("loss", "accuracy")}
    for name in ("loss", "accuracy"):
        values = enumerate(scores[f"codebook_{name}"])
        metrics |= {f"{name}_{codebook}": value for codebook, value in values}
    return metrics
