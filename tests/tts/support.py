"""Small runs on the golden checkpoint and shards."""

import io
import json
import tarfile

import numpy as np
import torch
from safetensors.torch import load_file

from tests.training.support import DATA, load
from trainer.recipes.tts.recipe import starting_model

GOLDEN = DATA / "codebook-tts"
CHECKPOINT = GOLDEN / "checkpoint"
DATA_CONFIG = GOLDEN / "data_config.json"
RECORD = json.loads((GOLDEN / "expected.json").read_text())
CPU = torch.device("cpu")

# Overrides of upstream's JSON. The rate is high, so that a wrong update shows within a few steps;
# eps is too, so that Adam does not magnify rounding errors in near-zero gradients.
SMALL = {
    "config": DATA.parents[1] / "configs/omnivoice_train.json",
    "data_config": DATA_CONFIG,
    "init_from_checkpoint": CHECKPOINT,
    "steps": 4,
    "batch_tokens": 100,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.01,
    "warmup_ratio": 0,
    "mixed_precision": "no",
    "logging_steps": 1,
    "min_sample_tokens": 1,
    "optimizer.params.eps": 0.001,
    "batching.window": 8,
    "training.activation_checkpointing": False,
    "experiment.sample_every": 0,
    "experiment.tensorboard": False,
}


def settings_with(changes=None):
    return load("unused", changes, SMALL)[1]


def golden_network(changes=None):
    settings = settings_with(changes)
    origin = starting_model(settings).origin
    return starting_model(settings).load(CPU), origin


def final_weights(folder):
    return load_file(folder / "checkpoints/final/model.safetensors")


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def write_shard(folder, name, members, labels=None, tar_format=tarfile.PAX_FORMAT):
    """With the standard library alone. Returns the shard's line of a manifest."""
    tar, jsonl = folder / f"{name}.tar", folder / f"{name}.jsonl"
    with tarfile.open(tar, "w", format=tar_format) as archive:
        for key, content in members.items():
            content = content if isinstance(content, bytes) else npy(content)
            member = tarfile.TarInfo(f"{key}.npy")
            member.size, member.mtime = len(content), 1.5
            archive.addfile(member, io.BytesIO(content))
    if labels is None:
        labels = [{"id": key, "text": f"text of {key}"} for key in reversed(members)]
    jsonl.write_text("".join(json.dumps(label) + "\n" for label in labels))
    return f"{tar.name} {jsonl.name} {len(members)} 1.0\n"


def write_data(folder, members, labels=None):
    """One shard, as both splits of a data config."""
    (folder / "data.lst").write_text(write_shard(folder, "shard", members, labels))
    entries = [{"manifest_path": ["data.lst"]}]
    (folder / "data.json").write_text(json.dumps({"train": entries, "dev": entries}))
    return folder / "data.json"


def golden_samples():
    """Each label and its codes, read with the standard library."""
    samples = {}
    for tar in sorted(GOLDEN.glob("data/audios/*.tar")):
        lines = (GOLDEN / f"data/txts/{tar.stem}.jsonl").read_text(encoding="utf-8").splitlines()
        with tarfile.open(tar) as archive:
            for label in map(json.loads, lines):
                content = archive.extractfile(f"{label['id']}.npy").read()
                samples[label["id"]] = label, np.load(io.BytesIO(content)).astype(np.int64)
    return samples
