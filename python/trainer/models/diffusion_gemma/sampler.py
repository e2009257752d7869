"""Write a response a canvas at a time, each denoised from uniform noise."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from trainer.compute.draws import Draws
from trainer.models.diffusion_gemma.model import Context, DiffusionGemma
from trainer.models.diffusion_gemma.settings import Lengths, SamplerSettings
from trainer.models.library import LibraryNetwork

_TIME_MARGIN = 1e-6
# 128 tokens of the released vocabulary.
CHUNK_LOGITS = 1 << 25


@dataclass
class Generation:
    # Without the stop token.
    ids: list[int] = field(default_factory=list)
    denoising_steps: int = 0
    canvases: int = 0
    has_stopped: bool = False

    def add(self, canvas: list[int], steps: int, stop_ids: Collection[int]) -> None:
        end = next((slot for slot, token in enumerate(canvas) if token in stop_ids), None)
        self.ids += canvas[:end]
        self.denoising_steps += steps
        self.canvases += 1
        self.has_stopped = end is not None


@dataclass(frozen=True)
class Sampler:
    """Writes responses. Each depends on its own draws, and not on the rest of its batch."""

    network: LibraryNetwork
    settings: SamplerSettings
    lengths: Lengths
    stop_ids: Collection[int]
    # Ranks that share a sharded network must all go on while any has work left.
    on_any_rank: Callable[[bool], bool] = bool

    @torch.no_grad()
    def __call__(self, prompts: Sequence[list[int]], seed: int, first: int = 0) -> list[Generation]:
        """Answer the prompts. `first` is the first one's index among all that use this seed."""
        generations = [Generation() for _ in prompts]
        draws = Draws(seed, 0, range(first, first + len(prompts)))
        self.network(self._generate, prompts, generations, draws)
        return generations

    def _generate(
        self,
        model: DiffusionGemma,
        prompts: Sequence[list[int]],
        generations: list[Generation],
        draws: Draws,
    ) -> None:
        device, size = model.table.device, self.lengths.canvas_length
        starts = torch.tensor([len(prompt) for prompt in prompts], device=device)
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        _, context = model.encode(ids.to(device), starts)
        for number in range(self.lengths.canvases):
            wanted = np.array([not generation.has_stopped for generation in generations])
            canvas, steps = self._denoise(
                model, context, starts, wanted, replace(draws, step=number)
            )
            for row in np.flatnonzero(wanted):
                generations[row].add(canvas[row].tolist(), int(steps[row]), self.stop_ids)
            goes_on = not all(generation.has_stopped for generation in generations)
            if number + 1 == self.lengths.canvases or not self.on_any_rank(goes_on):
                return
            sizes = torch.full_like(starts, size)
            _, context = model.encode(canvas.to(device), sizes, after=(context, starts))
            starts = starts + size

    def _denoise(
        self,
        model: DiffusionGemma,
        context: Context,
        starts: Tensor,
        active: NDArray[np.bool_],
        draws: Draws,
    ) -> tuple[Tensor, NDArray[np.int64]]:
        """Return the denoised canvases, and the model calls that each took."""
        settings, size, table = self.settings, self.lengths.canvas_length, model.table
        times = np.linspace(1 - _TIME_MARGIN, _TIME_MARGIN, settings.steps)
        canvas, belief = draws.integers("first canvas", len(table), size), model.no_belief()
        steps, is_sure = np.zeros(len(active), np.int64), np.zeros_like(active)
        for call in range(settings.steps - 1):
            hidden = model.denoise(canvas.to(table.device), belief, context, starts)
            uniform = torch.from_numpy(draws.uniform(f"candidate {call}", size)).float()
            candidates, entropy, belief = predict(
                hidden, table, model.softcap, settings.temperature, uniform.to(table.device)
            )
            # A canvas that was sure at the last call now goes straight to the final time.
            then = np.where(is_sure, times[-1], times[call + 1])
            moved = move(canvas, candidates.cpu(), times[call], then, len(table), draws, call)
            canvas = torch.where(torch.from_numpy(active)[:, None], moved, canvas)
            steps += active
            active = active & ~is_sure
            if not self.on_any_rank(bool(active.any())):
                break
            if settings.early_stopping:
                is_sure = entropy.mean(1).cpu().numpy() <= settings.entropy_threshold
        return canvas, steps


def move(
    canvas: Tensor,
    candidates: Tensor,
    now: float,
    then: NDArray[np.float64],
    vocabulary: int,
    draws: Draws,
    call: int,
) -> Tensor:
    """Draw each row at its time `then`, given the canvas `now`, if the candidates were clean."""
    clean = torch.from_numpy(1 - then)[:, None]
    survives = (1 - now) / clean
    agrees = canvas == candidates
    # Where they agree, taking the candidate is one more way to keep the token.
    renew, take = (1 - survives) * (1 - clean), (1 - survives) * clean
    keep = survives * (1 - clean) + agrees * vocabulary * survives * clean
    choice = torch.from_numpy(draws.uniform(f"action {call}", canvas.shape[1]))
    choice = choice * (renew + take + keep)
    fresh = draws.integers(f"fresh token {call}", vocabulary, canvas.shape[1])
    kept_or_taken = torch.where(choice < renew + take, candidates, canvas)
    return torch.where(choice < renew, fresh, kept_or_taken)


class Prediction(NamedTuple):
    tokens: Tensor
    entropy: Tensor
    belief: Tensor


def soft_embedding(hidden: Tensor, table: Tensor, softcap: float) -> Tensor:
    """Return softmax(logits) · table. Only that table gets a gradient, not the logits."""

    def of_chunk(chunk: Tensor) -> Tensor:
        return (_probabilities(chunk, table, softcap) @ table).float()

    parts = [checkpoint(of_chunk, chunk, use_reentrant=False) for chunk in _chunks(hidden, table)]
    return torch.cat(parts).view_as(hidden)


def predict(
    hidden: Tensor, table: Tensor, softcap: float, temperature: float, uniform: Tensor
) -> Prediction:
    """Sample the tempered logits, with one number of `uniform` a token."""
    parts = []
    chunks = zip(_chunks(hidden, table), _chunks(uniform[..., None], table), strict=True)
    for chunk, draws in chunks:
        probabilities = _probabilities(chunk, table, softcap, temperature)
        cumulative = probabilities.cumsum(-1)
        # Rounding leaves the total a little off 1.
        tokens = torch.searchsorted(cumulative, (1 - draws) * cumulative[:, -1:])
        entropy = -torch.xlogy(probabilities, probabilities).sum(-1)
        parts.append((tokens.clamp(max=len(table) - 1), entropy, (probabilities @ table).float()))
    tokens, entropy, beliefs = map(torch.cat, zip(*parts, strict=True))
    return Prediction(tokens.view_as(uniform), entropy.view_as(uniform), beliefs.view_as(hidden))


def _chunks(tokens: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    return tokens.flatten(0, -2).split(max(1, CHUNK_LOGITS // len(table)))


@torch.no_grad()
def _probabilities(hidden: Tensor, table: Tensor, softcap: float, temperature: float = 1) -> Tensor:
    logits = F.linear(hidden, table).float()
    return logits.div_(softcap).tanh_().mul_(softcap / temperature).softmax(-1)
