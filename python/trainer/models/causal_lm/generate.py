"""Continuing prompts."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from transformers import GenerationConfig

from trainer.errors import UserError
from trainer.models.causal_lm.settings import SamplerSettings
from trainer.models.causal_lm.tokenizer import TextTokenizer


def position_limit(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


@torch.no_grad()
def continuations(
    model: Any,
    tokenizer: TextTokenizer,
    prompts: Sequence[list[int]],
    sampler: SamplerSettings,
    device: torch.device,
) -> list[str]:
    """An operation for a LibraryNetwork. Ranks that share its weights must all call it."""
    longest, limit = max(map(len, prompts)), position_limit(model)
    if limit and longest + sampler.max_new_tokens > limit:
        raise UserError(
            f"A prompt of {longest:,} tokens and sampler.max_new_tokens={sampler.max_new_tokens} "
            f"exceed the model's {limit:,} positions."
        )
    ids = [[tokenizer.end] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    chance = {"temperature": sampler.temperature, "top_p": sampler.top_p, "top_k": 0}
    # In place of the model's own, whose penalties and cut-offs would fill in what this leaves out.
    model.generation_config = GenerationConfig(
        max_new_tokens=sampler.max_new_tokens,
        eos_token_id=tokenizer.end,
        pad_token_id=tokenizer.end,
        do_sample=sampler.temperature > 0,
        **(chance if sampler.temperature else {}),
    )
    made = model.generate(
        input_ids=torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        synced_gpus=dist.is_initialized() and dist.get_world_size() > 1,
    )
    # Decoded with the prompt, since some tokenizers drop the space at the start of a text.
    return [
        tokenizer.decode(prompt + new).removeprefix(tokenizer.decode(prompt))
        for prompt, new in zip(prompts, made[:, longest:].tolist(), strict=True)
    ]
