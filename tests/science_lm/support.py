"""Tiny models, a generated corpus, and small runs on them."""

import json
import random

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.training.support import ROOT, load
from trainer.compute.placement import for_inference
from trainer.compute.world import World
from trainer.models.causal_lm.origin import Origin
from trainer.recipes.science_lm import networks
from trainer.recipes.science_lm.data import collate
from trainer.recipes.science_lm.documents import Document
from trainer.recipes.science_lm.networks import TERMS, Objective

CPU = torch.device("cpu")
END, VOCABULARY = "<|end|>", 264
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
# Overrides of Vortex's file. The rate is high, so that a wrong update shows within a few steps;
# eps is too, so that Adam does not magnify rounding errors in near-zero gradients.
SMALL = {
    "config": ROOT / "configs/vortex.json",
    "sequence_length": 96,
    "device": "cpu",
    "use_amp": False,
    "max_steps": 4,
    "warmup_steps": 1,
    "learning_rate": 0.01,
    "micro_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "global_batch_size": None,
    "log_interval": 1,
    "eval_interval": 0,
    "num_workers": 1,
    "optimizer.params.eps": 0.001,
    "training.activation_checkpointing": False,
    "experiment.sample_every": 0,
    "experiment.tensorboard": False,
}


def write_tokenizer(folder):
    """One token a byte, so that a test can tell which characters a token stands for."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(folder)


def write_model(folder, kind="llama", **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def records(count, tag="", seed=0):
    """Each begins with its own name. Physics has equations, and biology citations."""
    choose = random.Random(seed)
    for number in range(count):
        digit = choose.randrange(1, 5)
        domain, text = choose.choice(
            [
                ("physics", f"force $F={digit}m$ so {2 * digit}"),
                ("biology", "cells divide" + " again" * digit + f" [{digit}]"),
                (None, "words " * digit),
            ]
        )
        yield {"text": f"{tag}{number}: {text}", "domain": domain}


def settings_with(base, changes=None):
    return load("unused", changes, base)[1]


def final_weights(folder):
    final = folder / "checkpoints/final"
    return load_file(final / "model.safetensors") | load_file(final / "heads/heads.safetensors")


class Bench:
    """A model as the recipe loads it, and its loss terms on documents of a test's choice."""

    def __init__(self, model, changes=None):
        given = {"model_name_or_path": model, "train_files": "unused", **(changes or {})}
        settings, origin = settings_with(SMALL, given), Origin(model)
        self.tokenizer = origin.tokenizer
        self.network = networks.ScienceModel(settings).with_heads(
            for_inference(World(), settings.training).place, CPU
        )
        self.behaviour = networks.behaviour_of(self.network, settings, World())
        rule, digits = self.behaviour.logits, self.tokenizer.digits
        self.objective = Objective(self.network.heads, rule, digits, "auto", CPU)

    def document(self, text, **notes):
        [length] = self.tokenizer.lengths([text])
        return Document(text=text, length=length, tokenizer=self.tokenizer, **notes)

    def terms(self, *rows):
        """Each row is a list of documents. Means, with their graphs."""
        sequences = [[piece for d in row for piece in d.pieces(128)] for row in rows]
        if not self.behaviour.packs:
            sequences = [[piece] for row in sequences for piece in row]
        inputs = collate(sequences, self.tokenizer.digits, self.behaviour.packs)
        sums = zip(TERMS, self.network(self.objective, inputs), strict=True)
        return {term: total / max(1, inputs.counts[term]) for term, total in sums}


def own_loss(model, documents):
    """transformers' loss, on each document alone, averaged over all their targets."""
    ids = [torch.from_numpy(document.tokens.ids)[None] for document in documents]
    sums = [model(input_ids=row, labels=row).loss * (row.shape[1] - 1) for row in ids]
    return sum(sums) / sum(row.shape[1] - 1 for row in ids)
