"""A generated task that a tiny model learns on a CPU: compare two numbers, and say why.

Records have PubMedQA's fields. The explanation fills the first canvas and the decision falls in
the second, so a right answer needs both.
"""

import itertools
import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    DiffusionGemmaConfig,
    DiffusionGemmaForBlockDiffusion,
    PreTrainedTokenizerFast,
)

from trainer.io.files import new_folder, require_unused
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.text import BOS, END_OF_TURN, EOS, TURN
from trainer.recipes.text_diffusion.pubmedqa import MARKER

_PAD = "<pad>"
_NUMBERS = range(10, 100)
_TEST_RECORDS = 200
_MOST_TOKENS = 320


def write_task(output: Path) -> None:
    require_unused(output)
    # No pair comes twice, so those of the test set are unseen.
    pairs = np.random.default_rng(0).permutation(list(itertools.permutations(_NUMBERS, 2)))
    records = [_record(first, second) for first, second in pairs]
    splits = {"test": records[:_TEST_RECORDS], "train": records[_TEST_RECORDS:]}
    texts = [
        f"user\n{r['prompt']}\nmodel\n{r['long_response']} {MARKER}{r['response']}" for r in records
    ]
    with new_folder(output.resolve()) as temporary:
        for name, split in splits.items():
            (temporary / f"{name}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in split))
        write_model(temporary / "model", texts)
    log.info(f"Wrote train.jsonl, test.jsonl and model/ to {output}")


def _record(first: int, second: int) -> dict[str, str]:
    relation, decision = ("above", "yes") if first > second else ("below", "no")
    return {
        "prompt": f"Is {first} above {second}?",
        "response": decision,
        "long_response": f"{first} is {relation} {second}.",
    }


def write_model(folder: Path, texts: list[str]) -> None:
    """Write a random model, with a tokenizer that is fitted to `texts` and takes any other."""
    tokenizer = _tokenizer(texts)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=_PAD, eos_token=EOS, bos_token=BOS
    ).save_pretrained(folder)
    text = {
        "vocab_size": tokenizer.get_vocab_size(),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 16,
        "global_head_dim": 16,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        # Slow rotations could not tell a few dozen positions apart.
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 100.0}
            for kind in ("sliding_attention", "full_attention")
        },
    }
    vision = {
        "model_type": "gemma4_vision",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "position_embedding_size": 16,
    }
    config = DiffusionGemmaConfig(text_config=text, vision_config=vision, canvas_length=8)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = DiffusionGemmaForBlockDiffusion(config)
        # Scores are not divided by √width, so attention would start out sharp and learn slowly.
        for name, weight in model.model.decoder.named_parameters():
            if name.endswith(("q_norm.weight", "k_norm.weight")):
                weight.fill_(0.5)
    model.save_pretrained(folder)


def _tokenizer(texts: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_MOST_TOKENS,
        special_tokens=[_PAD, EOS, BOS, TURN, END_OF_TURN],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
