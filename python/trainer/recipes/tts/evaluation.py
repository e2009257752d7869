"""Scores on the dev split."""

from functools import partial
from typing import Any

import torch

from trainer.compute.world import World
from trainer.models.document_attention import Kernel
from trainer.models.library import LibraryNetwork
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.processor import Utterance
from trainer.models.omnivoice.sampler import Prompt, Sampler
from trainer.recipes.tts.data import SpeechData

_SAMPLED_AT_ONCE = 16


@torch.no_grad()
def masked_scores(
    network: LibraryNetwork, data: SpeechData, kernel: Kernel, world: World
) -> dict[str, Any]:
    """Sums and counts are over the whole split, so batching and ranks do not change them."""
    audio = network.model.audio
    totals = torch.zeros(3, audio.num_audio_codebook, dtype=torch.float64)
    samples = dropped = 0
    windows = data.dev_windows()
    while window := world.each(lambda: next(windows, None)):
        members = window.batches.members
        samples += sum(map(len, members))
        dropped += len(window.batches.dropped)
        # A rank with no batch left still runs a pass, since the others need its weights.
        for first in range(0, len(members), world.size):
            own = first + world.rank
            inputs = world.each(partial(window.load, members[min(own, len(members) - 1)]))
            totals += network(OmniVoice.scores, inputs, kernel) * (own < len(members))
    losses, hits, counts = world.sum(totals)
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
    """The share of codes that the sampler gets from text and length alone. Networks are whole."""
    samples, totals = data.first_samples(count), torch.zeros(2, dtype=torch.float64)
    for first in range(world.rank * _SAMPLED_AT_ONCE, len(samples), world.size * _SAMPLED_AT_ONCE):
        batch = samples[first : first + _SAMPLED_AT_ONCE]
        prompts = [prompt_of(utterance) for utterance, _ in batch]
        for sampled, (_, codes) in zip(sampler(prompts, 0, first), batch, strict=True):
            totals += torch.tensor([(sampled == codes).sum(), codes.size])
    hits, cells = world.sum(totals).tolist()
    return hits / max(cells, 1)


def prompt_of(utterance: Utterance) -> Prompt:
    return Prompt(utterance.text, utterance.frames, utterance.language, utterance.instruction)


def as_metrics(scores: dict[str, Any]) -> dict[str, float]:
    metrics = {f"eval/{name}": scores[name] for name in ("loss", "accuracy")}
    for name in ("loss", "accuracy"):
        values = enumerate(scores[f"codebook_{name}"])
        metrics |= {f"eval/{name}_{codebook}": value for codebook, value in values}
    return metrics
