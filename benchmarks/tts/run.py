"""The tts recipe's reading, packing and attention, each beside the plain way to do it."""

import io
import json
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

import tokenstream
from trainer.compute.world import World
from trainer.config.load import read_request
from trainer.models.document_attention import attention_within
from trainer.models.omnivoice.inputs import Inputs
from trainer.recipes import load_recipe
from trainer.recipes.tts.data import SpeechData
from trainer.recipes.tts.recipe import starting_model
from trainer.recipes.tts.shards import DATA_CONFIG, Record, write_shards

ROOT = Path(__file__).parents[2]
SAMPLES, PACKS = 16_384, 900


def clips() -> Iterator[Record]:
    """Of 2 to 30 seconds, with about four tokens of text a second."""
    generator = np.random.default_rng(0)
    for number in range(SAMPLES):
        seconds = generator.uniform(2, 30)
        label = {"id": f"clip{number}", "text": " the" * int(4 * seconds), "language_id": "en"}
        yield Record(label, generator.integers(32, size=(8, int(25 * seconds))), seconds)


def timed(work: Callable[[], object]) -> tuple[float, object]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def compare_reading(data: Path, cache: Path) -> None:
    def with_tarfile() -> int:
        total = 0
        for line in (data / "train.lst").read_text().splitlines():
            tar, jsonl, *_ = line.split()
            rows = map(json.loads, Path(jsonl).read_text().splitlines())
            labels = {label["id"]: label for label in rows}
            with tarfile.open(tar, "r|") as archive:
                for member in archive:
                    codes = np.load(io.BytesIO(archive.extractfile(member).read()))
                    total += int(codes[0, 0]) + len(labels[member.name[:-4]]["text"])
        return total

    def with_stream() -> int:
        stream = tokenstream.CodeStream(
            data / "train.lst", batch_size=256, threads=1, cache_dir=cache
        )
        return sum(
            int(batch.codes(row)[0, 0]) + len(label["text"])
            for batch in stream
            for row, label in enumerate(batch.labels)
        )

    readers = {
        "tarfile and numpy, in file order": with_tarfile,
        "CodeStream, shuffled, with indexing": with_stream,
        "CodeStream, shuffled": with_stream,
    }
    totals = set()
    for name, read in readers.items():
        seconds, total = timed(read)
        totals.add(total)
        print(f"{name}: {SAMPLES / seconds:,.0f} samples/s")
    assert len(totals) == 1


def measure_packing(data: Path, cache: Path, open_packs: int) -> Inputs:
    overrides = [
        f"data_config={data / DATA_CONFIG}",
        f"init_from_checkpoint={ROOT / 'tests/data/codebook-tts/checkpoint'}",
        f"dataloader.cache_dir={cache}",
        f"batching.open_packs={open_packs}",
    ]
    _, settings = load_recipe(read_request(ROOT / "configs/omnivoice_train.json", overrides))
    with SpeechData(settings, starting_model(settings).origin).training(World()) as stream:
        started, filled = time.perf_counter(), 0
        for _ in range(PACKS):
            [inputs] = next(stream).batches
            filled += sum(inputs.document_lengths())
        rate = PACKS / (time.perf_counter() - started)
    print(f"{open_packs} open packs: {filled / PACKS / 8192:.2%} full, {rate:,.0f} packs/s")
    return inputs


def compare_attention(documents: torch.Tensor) -> None:
    """Forward and backward, with two of Qwen3's 16 heads."""
    states = [torch.randn(1, 2, 8192, 128, requires_grad=True) for _ in range(3)]
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    by_document = attention_within(documents, "sdpa", documents.device)
    ways = {
        "SDPA with a dense mask": lambda: F.scaled_dot_product_attention(*states, mask),
        "SDPA by document": lambda: by_document(*states, None),
    }
    gradients = []
    for name, attend in ways.items():
        runs = [timed(lambda a=attend: torch.autograd.grad(a().sum(), states)) for _ in range(2)]
        gradients.append(runs[0][1])
        print(f"{name}: {min(seconds for seconds, _ in runs):.2f} s")
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data, cache = Path(scratch, "data"), Path(scratch, "cache")
        write_shards(data, {"train": clips()}, shard_size=1000)
        compare_reading(data, cache)
        packs = [measure_packing(data, cache, open_packs) for open_packs in (1, 8)]
        compare_attention(packs[-1].document_ids)
