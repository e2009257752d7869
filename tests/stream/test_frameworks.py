"""Batches and streams in torch's loaders, and the manual's examples on two ranks."""

import json
import re
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from tokenstream import StateError, Stream

from .support import clips, word_tokenizer, write

MANUAL = Path(__file__).parents[2] / "docs/training-loops.md"


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.csv", clips(23))


def steps(batches):
    return [(batch.epoch, batch.row_ids.tolist()) for batch in batches]


def test_a_batch_is_a_mapping_of_what_a_model_takes(source, tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json")
    batch = next(Stream(source, batch_size=5, tokenizer=tokenizer, columns=["id"]))
    assert {**batch}.keys() == set(batch) == {"input_ids", "attention_mask", "id"}
    assert (len(batch), batch["text"], batch.get("labels")) == (5, batch.text, None)
    assert {key: tensor.tolist() for key, tensor in batch.to("cpu").items()} == {
        "input_ids": batch.input_ids.tolist(),
        "attention_mask": batch.attention_mask.tolist(),
        "id": batch.columns["id"].tolist(),
    }
    assert batch.to(torch.device("meta"))["input_ids"].is_meta


def test_one_process_can_prepare_a_dataloader_of_text(source):
    loader = Accelerator(cpu=True).prepare(
        DataLoader(Stream(source, batch_size=5), batch_size=None)
    )
    found = [batch["text"] for _ in range(2) for batch in loader]
    assert found == [batch.text for batch in Stream(source, batch_size=5, epochs=2)]


@pytest.mark.parametrize(
    ("context", "persists"),
    [("fork", False), ("fork", True), pytest.param("spawn", True, marks=pytest.mark.slow)],
)
def test_epochs_and_states_reach_workers(source, context, persists):
    stream, expected = Stream(source, batch_size=5), steps(Stream(source, batch_size=5, epochs=3))
    options = {"multiprocessing_context": context, "persistent_workers": persists}
    loader, found = DataLoader(stream, batch_size=None, num_workers=2, **options), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        found += loader
    assert (len(loader), steps(found)) == (5, expected)
    stream.load_state_dict(stream.state_dict(after=found[6]))
    assert steps(loader) == expected[7:10]


class Wrapped(IterableDataset):
    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        yield from self.stream

    def state_dict(self):
        return self.stream.state_dict()

    def load_state_dict(self, state):
        self.stream.load_state_dict(state)


def stateful_loops(source, state=None, first=0, wrap=lambda stream: stream, rows=5, **options):
    """Each batch of three epochs, with the loader's state after it and after each loop."""
    stream = Stream(source, batch_size=rows)
    loader = StatefulDataLoader(wrap(stream), batch_size=None, **options)
    loader.load_state_dict(state or {})
    for epoch in range(first, 3):
        stream.set_epoch(epoch)
        for batch in loader:
            yield batch, loader.state_dict(), epoch
        yield None, loader.state_dict(), epoch + 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 3, "persistent_workers": True},
        {"num_workers": 2, "wrap": Wrapped},
    ],
    ids=["no workers", "workers", "persistent", "wrapped"],
)
def test_a_stateful_dataloader_resumes_exactly(source, options):
    expected = steps(Stream(source, batch_size=5, epochs=3))
    saved = list(islice(stateful_loops(source, **options), 9))
    # The first batch, an epoch's last batch, the end of its loop, and within the next.
    for stop in (0, 4, 5, 8):
        _, state, epoch = saved[stop]
        both = [*saved[: stop + 1], *stateful_loops(source, state, epoch, **options)]
        assert steps(batch for batch, *_ in both if batch is not None) == expected


def test_a_workers_state_refuses_another_batch_size_or_epoch(source):
    _, state, _ = next(stateful_loops(source, num_workers=2))
    with pytest.raises(StateError, match="Resume with the workers, ranks and batch size"):
        next(stateful_loops(source, state, rows=4, num_workers=2))
    with pytest.raises(StateError, match=r"resume with set_epoch\(0\), not 1"):
        next(stateful_loops(source, state, first=1, num_workers=2))


RANK = """
import json, os, sys, torch, tokenstream
rank, world_size, device = int(os.environ["RANK"]), 2, "cpu"

def make_stream(**more):
    return tokenstream.Stream("a.txt", batch_size=3, tokenizer="t.json", max_length=2, **more)

class Recorder(torch.nn.Linear):
    def forward(self, input_ids, attention_mask):
        seen[-1] += input_ids[:, 0].tolist()
        return {"loss": super().forward(attention_mask.float()).mean()}

seen = []
for example in json.loads(sys.argv[1]):
    seen.append([])
    model = Recorder(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    exec(example)
with open(f"rank-{rank}.json", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.slow
def test_the_manuals_examples_see_every_row_once_per_epoch_on_two_ranks(tmp_path):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    words = [f"w{number}" for number in range(17)]
    (tmp_path / "a.txt").write_text("\n".join(words))
    word_tokenizer(tmp_path / "t.json", [*words, "<unk>", "<pad>"])
    (tmp_path / "rank.py").write_text(RANK)
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line = [sys.executable, *launch, "--nproc-per-node=2", "rank.py", json.dumps(examples)]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr

    left, right = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2))
    assert len(left) == len(right) == 5
    for ours, theirs in zip(left, right, strict=True):
        first, second = ours[:9] + theirs[:8], ours[9:] + theirs[8:]
        assert sorted(first) == sorted(second) == list(range(17))
        assert first != second
