"""One micro-batch: its canvases, their corruption, and the two losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.config.settings import Backend
from trainer.models.diffusion_gemma import readout
from trainer.models.diffusion_gemma.examples import Example
from trainer.models.diffusion_gemma.model import DiffusionGemma
from trainer.recipes.text_diffusion.settings import ObjectiveSettings

IGNORED = -100
_TIME_MARGIN = 1e-4


class Inputs(NamedTuple):
    """The Gemma example's padding after the prompt takes no positions, so it is left out."""

    # [batch, longest]: each prompt, then its clean canvases, then padding.
    ids: Tensor
    lengths: Tensor
    next_ids: Tensor
    # The canvas that is denoised, and the position of its first token.
    clean: Tensor
    noisy: Tensor
    starts: Tensor
    is_self_conditioned: Tensor

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(tensor.to(device) for tensor in self))


def self_conditioned(draws: Draws, objective: ObjectiveSettings) -> Tensor:
    return torch.from_numpy(draws.chance("self-conditioning", objective.self_conditioning))


def make_inputs(
    examples: Sequence[Example],
    draws: Draws,
    objective: ObjectiveSettings,
    eos_id: int,
    vocabulary: int,
) -> Inputs:
    size = objective.canvas_length
    rows = [
        torch.tensor(e.prompt + e.response + [eos_id] * (-len(e.response) % size)) for e in examples
    ]
    ids, lengths = pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
    prompts = torch.tensor([len(example.prompt) for example in examples])

    following = torch.arange(1, ids.shape[1] + 1)
    # In the Gemma example, padding follows a short prompt, so the response's start is no target.
    is_parted = (following == prompts[:, None]) & (prompts[:, None] < objective.prompt_length)
    next_ids = ids.roll(-1, 1).masked_fill(is_parted | (following >= lengths[:, None]), IGNORED)

    chosen = torch.from_numpy(draws.uniform("canvas")) * ((lengths - prompts) // size)
    starts = prompts + chosen.long() * size
    clean = ids.gather(1, starts[:, None] + torch.arange(size))
    time = _TIME_MARGIN + (1 - 2 * _TIME_MARGIN) * draws.uniform("time", 1)
    is_replaced = torch.from_numpy(draws.uniform("corruption", size) < time)
    noisy = torch.where(is_replaced, draws.integers("noise", vocabulary, size), clean)
    return Inputs(ids, lengths, next_ids, clean, noisy, starts, self_conditioned(draws, objective))


def losses(
    model: DiffusionGemma,
    inputs: Inputs,
    objective: ObjectiveSettings,
    backend: Backend,
    first_pass: bool,
) -> tuple[Tensor, Tensor]:
    """The decoder's and the encoder's, each a mean over examples.

    `first_pass` may be false only if no example on any rank is self-conditioned.
    """
    encoded, context = model.encode(inputs.ids, inputs.lengths)
    if objective.stop_gradient_from_denoiser_to_encoder:
        context = context.detach()
    belief = model.no_belief()
    if first_pass:
        with torch.no_grad():
            guess = model.denoise(inputs.noisy, belief, context, inputs.starts)
        informed = readout.belief(guess, model.table, model.softcap)
        belief = torch.where(inputs.is_self_conditioned[:, None, None], informed, belief)
    denoised = model.denoise(inputs.noisy, belief, context, inputs.starts)

    def mean_over_examples(hidden: Tensor, labels: Tensor) -> Tensor:
        targets = (labels != IGNORED).sum(1, keepdim=True).clamp(min=1)
        return cross_entropy(
            hidden,
            model.table,
            labels,
            token_weight=1 / (targets * len(labels)),
            softcap=model.softcap,
            reduction="sum",
            backend=backend,
        )

    return mean_over_examples(denoised, inputs.clean), mean_over_examples(encoded, inputs.next_ids)
