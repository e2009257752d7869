"""A generated task that a tiny model learns on a CPU: say a word, one frame a letter.

A letter has its own code in each codebook. Words differ in length, so no frame lies at a fixed
distance from its letter, and the model must find the alignment.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3Model

from trainer.io.files import atomically, require_unused
from trainer.io.terminal import log
from trainer.recipes.tts.shards import DATA_CONFIG, Record, write_shards

LETTERS = "abcdefghijklmnop"
_CODEBOOKS = 4
_LENGTHS = range(4, 9)
_TRAIN_WORDS, _DEV_WORDS = 20_000, 200


def write_task(output: Path) -> None:
    require_unused(output)
    records = _records()
    dev = [next(records) for _ in range(_DEV_WORDS)]
    train = (next(records) for _ in range(_TRAIN_WORDS))
    write_shards(output, {"train": train, "dev": dev}, shard_size=5000)
    with atomically(output / "backbone") as temporary:
        _write_backbone(temporary)
    log.info(f"Wrote {output / DATA_CONFIG} and {output / 'backbone'}")


def _records() -> Iterator[Record]:
    """Yield distinct words, so that those of the dev split are unseen."""
    generator = np.random.default_rng(0)
    table = np.stack([generator.permutation(len(LETTERS)) for _ in range(_CODEBOOKS)])
    seen = set()
    while True:
        letters = generator.integers(len(LETTERS), size=generator.choice(_LENGTHS))
        word = "".join(LETTERS[letter] for letter in letters)
        if word not in seen:
            seen.add(word)
            yield Record({"id": word, "text": word}, table[:, letters], len(word) / 25)


def _write_backbone(folder: Path) -> None:
    # Merges make one token of `None`, which stands twice in every sample.
    merges = [("N", "o"), ("No", "n"), ("Non", "e")]
    tokens = ["<pad>", "<unk>", *LETTERS, "N", *map("".join, merges)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>")),
        pad_token="<pad>",
        unk_token="<unk>",
    ).save_pretrained(folder)
    config = Qwen3Config(
        vocab_size=len(tokens),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
        rope_parameters={"rope_type": "default", "rope_theta": 30.0},
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        Qwen3Model(config).save_pretrained(folder)
