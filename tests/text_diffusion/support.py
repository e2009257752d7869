"""Small runs on a tiny random model."""

import json

import torch
from transformers import DiffusionGemmaForBlockDiffusion

from tests.training.support import load
from trainer.compute.placement import Placement
from trainer.compute.recomputation import Recomputation
from trainer.compute.world import World
from trainer.config.settings import ParallelSettings
from trainer.recipes.text_diffusion.recipe import starting_model
from trainer.recipes.text_diffusion.tiny import write_model

WORDS = ["owl", "fox", "elk", "bee", "ant", "cod", "hen", "yak"]
RECORDS = [
    {
        "prompt": " ".join(WORDS[(number + k * k) % 8] for k in range(1 + number % 5)),
        "response": " ".join(WORDS[(number * k) % 8] for k in range(1 + number * 3 % 10)),
    }
    for number in range(13)
]


def small(model, data):
    """Overrides of the shipped config.

    The rate is high, so that a wrong update shows within a few steps; eps is too, so that Adam
    does not magnify rounding errors in near-zero gradients.
    """
    return {
        "config": "diffusiongemma_pubmedqa",
        "text_diffusion.model": model,
        "text_diffusion.data": data,
        "evaluation.data": "null",
        "evaluation.holdout": 3,
        "text_diffusion.answers": "plain",
        "text_diffusion.prompt_length": 16,
        "text_diffusion.canvas_length": 4,
        "text_diffusion.global_batch_size": 4,
        "sampler.steps": 4,
        "training.max_train_steps": 3,
        "training.mixed_precision": "no",
        "training.activation_checkpointing": False,
        "optimizer.params.lr": 0.01,
        "optimizer.params.eps": 0.001,
        "lr_scheduler.params.warmup_steps": 0,
        "lr_scheduler.params.max_steps": 10,
        "experiment.export_checkpoints": False,
        "experiment.log_every": 1,
        "experiment.sample_every": 0,
        "experiment.tensorboard": False,
    }


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]


def write_uneven_model(folder):
    """No two scales are alike, and the sliding window is shorter than a prompt."""
    write_model(folder, [f"user\nmodel\n{' '.join(WORDS * 2)}", *WORDS])
    model = DiffusionGemmaForBlockDiffusion.from_pretrained(folder)
    model.config.text_config.sliding_window = 6
    generator = torch.Generator().manual_seed(0)
    scalars = [value for name, value in model.named_buffers() if name.endswith("layer_scalar")]
    with torch.no_grad():
        for weight in (*model.parameters(), *scalars):
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.2 / weight.ndim)
    model.save_pretrained(folder)


def in_transformers(folder):
    model, report = DiffusionGemmaForBlockDiffusion.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def placed(base, changes=None):
    """The network that a run would start with, its settings and its tokenizer."""
    settings = load("unused", changes, base)[1]
    model = starting_model(settings)
    placement = Placement(
        World(), ParallelSettings(), settings.training, Recomputation.plain(settings.training)
    )
    return model.place(placement.place, trains=True), settings, model.base.tokenizer
