"""Continuing prompts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)

from trainer.errors import UserError
from trainer.models.causal_lm.settings import SamplerSettings
from trainer.models.causal_lm.tokenizer import TextTokenizer


def position_limit(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class _Draw(LogitsProcessor):
    """Leaves one token for a greedy search. Each row has its own noise, whatever its batch."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = zip(scores.softmax(-1), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=own) for row, own in rows])
        return torch.full_like(scores, -torch.inf).scatter(1, drawn, 0.0)


@torch.no_grad()
def continuations(
    model: Any,
    tokenizer: TextTokenizer,
    prompts: Sequence[list[int]],
    sampler: SamplerSettings,
    device: torch.device,
    seeds: Sequence[int] | None = None,
) -> list[str]:
    """An operation for a LibraryNetwork. Ranks that share its weights must all call it.

    With `seeds`, one per prompt, this rank has the whole network, and works on its own.
    """
    longest, limit = max(map(len, prompts)), position_limit(model)
    if limit and longest + sampler.max_new_tokens > limit:
        raise UserError(
            f"A prompt of {longest:,} tokens and sampler.max_new_tokens={sampler.max_new_tokens} "
            f"exceed the model's {limit:,} positions."
        )
    ids = [[tokenizer.end] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    chance = LogitsProcessorList()
    if sampler.temperature:
        chance.append(TemperatureLogitsWarper(float(sampler.temperature)))
        if sampler.top_p < 1:
            chance.append(TopPLogitsWarper(sampler.top_p))
        chance.append(_Draw(seeds or range(len(prompts)), device))
    # In place of the model's own, whose penalties and cut-offs would fill in what this leaves out.
    model.generation_config = GenerationConfig(
        max_new_tokens=sampler.max_new_tokens,
        eos_token_id=tokenizer.end,
        pad_token_id=tokenizer.end,
        do_sample=False,
    )
    made = model.generate(
        input_ids=torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        logits_processor=chance,
        synced_gpus=seeds is None and dist.is_initialized() and dist.get_world_size() > 1,
    )
    # Decoded with the prompt, since some tokenizers drop the space at the start of a text.
    return [
        tokenizer.decode(prompt + new).removeprefix(tokenizer.decode(prompt))
        for prompt, new in zip(prompts, made[:, longest:].tolist(), strict=True)
    ]
