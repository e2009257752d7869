"""Labels, packed rows, and tokenizers from the Hub or from memory."""

import json
import pickle
import re
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from tokenstream import SettingsError, StateError, Stream, encode

from .servers import Server
from .support import FIXTURES, WORDS, output_of, start_python, word_tokenizer, write
from .test_remote_web import use_hub

MANUAL = Path(__file__).parents[2] / "docs/language-models.md"
END, LENGTH = len(WORDS), 16


def documents(count, longest):
    random = np.random.default_rng(0)
    return [random.integers(100, size=n).tolist() for n in random.integers(1, longest, count)]


def saved(path, numbers):
    return write(path, [{"text": " ".join(map(str, document))} for document in numbers])


def ids_of(document):
    return [WORDS.index(str(number)) for number in document] + [END]


@pytest.fixture
def tokenizer(tmp_path):
    path = word_tokenizer(tmp_path / "words.json", [*WORDS, "<end>"])
    return PreTrainedTokenizerFast(tokenizer_file=str(path), eos_token="<end>")


@pytest.fixture
def packed(tmp_path, tokenizer):
    """Three windows an epoch, and some documents of several rows."""
    source = saved(tmp_path / "a.jsonl", documents(500, 40))
    usual = {"column": "text", "tokenizer": tokenizer, "max_length": LENGTH, "pack": True}
    return lambda **options: Stream(source, **{"batch_size": 6, **usual, **options})


def rows(batches):
    return [row for batch in batches for row in batch.input_ids.tolist()]


def test_every_id_of_every_document_comes_once_in_an_epoch(packed):
    found, filled = {}, []
    for batch in packed():
        edges = batch["cu_seq_lens_q"].tolist()
        assert batch["max_length_q"] == max(np.diff(edges))
        arrays = batch.input_ids, batch.attention_mask, batch.position_ids, batch.labels
        row_ids = iter(batch.row_ids.tolist())
        for start, end in pairwise(edges):
            ids, mask, positions, labels = (array.ravel()[start:end].tolist() for array in arrays)
            assert positions == list(range(end - start))
            assert labels == [-100, *(ids[1:] if all(mask) else [-100] * (len(ids) - 1))]
            if any(mask):
                found.setdefault(next(row_ids), []).append(ids)
        filled += batch.attention_mask.mean(1).tolist()
    for number, ids in enumerate(map(ids_of, documents(500, 40))):
        pieces = [ids[start : start + LENGTH] for start in range(0, len(ids), LENGTH)]
        assert sorted(found[number]) == sorted(pieces)
    assert np.mean(filled) > 0.95


@pytest.mark.parametrize("epochs", [2, None])
def test_a_state_resumes_the_same_rows_on_other_ranks(packed, epochs):
    stream, stops = packed(epochs=epochs, batch_size=16), {}
    whole = []
    for batch in islice(stream, 95):
        whole += batch.input_ids.tolist()
        stops[len(whole)] = json.loads(json.dumps(stream.state_dict()))
    assert {"packed_rows" in state for state in stops.values()} == {True, False}
    for done, state in stops.items():
        ranks = [packed(epochs=epochs, rank=n, world_size=3, batch_size=7) for n in range(3)]
        for rank in ranks:
            rank.load_state_dict(state)
        steps = islice(zip(*ranks, strict=True), 3)
        rest = rows(batch for step in steps for batch in step)[: len(whole) - done]
        assert rest == whole[done:][: len(rest)]
        assert rest or done == len(whole)


def test_a_stored_state_continues_with_the_same_rows(packed):
    stored = json.loads((FIXTURES / "packed-state-v3.json").read_text())
    stream = packed()
    stream.load_state_dict(stored["state"])
    assert next(stream).row_ids.tolist() == stored["next"]


def test_epochs_and_states_reach_workers(packed):
    stream, expected = packed(batch_size=50), list(packed(batch_size=50, epochs=2))
    loader, found = DataLoader(stream, batch_size=None, num_workers=2, persistent_workers=True), []
    for epoch in range(2):
        stream.set_epoch(epoch)
        found += loader
    assert rows(found) == rows(expected)
    assert [batch.epoch for batch in found] == sorted([0, 1] * (len(found) // 2))
    # Within the epoch's first window, where only the count of rows is ahead of its start.
    stream.load_state_dict(stream.state_dict(after=found[1]))
    stream.set_epoch(0)
    assert rows(loader) == rows(batch for batch in expected[2:] if batch.epoch == 0)
    assert rows(pickle.loads(pickle.dumps(packed()))) == rows(packed())


def test_a_last_step_is_split_evenly_or_dropped(packed):
    total = len(rows(packed()))
    sizes = [len(list(packed(batch_size=total // 3, rank=n, world_size=3))[-1]) for n in range(3)]
    assert sizes == [int(n < total % 3) for n in range(3)] != [0, 0, 0]
    stream = packed(batch_size=total - 1, drop_last=True)
    assert len(rows(stream)) == total - 1
    with pytest.warns(UserWarning, match="has reached its end"):
        assert not rows(stream)
    with pytest.warns(UserWarning, match="drops every row: there are 500 rows to pack"):
        packed(batch_size=total + 1, drop_last=True)


def test_ids_are_packed_without_a_tokenizer_and_get_one_end(tmp_path):
    source = write(tmp_path / "a.parquet", [{"ids": ids} for ids in ([5, 6, 9], [7], [8])])
    options = {"column": "ids", "batch_size": 2, "shuffle": False, "max_length": 5, "pack": True}
    assert rows(Stream(source, eos_id=9, **options)) == [[5, 6, 9, 7, 9], [8, 9, 0, 0, 0]]
    with pytest.raises(SettingsError, match="end-of-text token, or eos_id"):
        Stream(source, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": None}, "pack needs max_length"),
        ({"padding_side": "left"}, "pads on the right"),
        ({"columns": ["text"]}, "cannot give their columns"),
        ({"pack": False, "eos_id": 1}, "eos_id needs pack"),
        ({"tokenizer": None, "eos_id": 1}, "need a tokenizer"),
        ({"tokenizer": None, "max_length": None, "pack": False, "labels": True}, "need a tok"),
        ({"tokenizer": object()}, "not a object"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(packed, options, message):
    with pytest.raises(SettingsError, match=message):
        packed(**options)


def test_a_state_refuses_other_rows(packed):
    for then, now in (({}, {"max_length": 17}), ({}, {"pack": False}), ({"pack": False}, {})):
        with pytest.raises(StateError, match="the state was saved with pack="):
            packed(**now).load_state_dict(packed(**then).state_dict())


@pytest.fixture
def model(tmp_path, tokenizer):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=END + 1, num_hidden_layers=2, initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def loss_one_by_one(model, documents):
    """transformers' own loss, with neither padding nor neighbours."""
    each = [torch.tensor([ids]) for ids in documents if len(ids) > 1]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in each)
    return total / sum(ids.numel() - 1 for ids in each)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("options", [{"pack": True}, {"labels": True, "padding_side": "left"}, {}])
def test_a_batchs_loss_is_that_of_its_documents_alone(model, tmp_path, attention, options):
    network = AutoModelForCausalLM.from_pretrained(model, attn_implementation=attention)
    source, options = saved(tmp_path / "a.jsonl", documents(12, 9)), options or {"labels": True}
    stream = Stream(source, column="text", batch_size=12, tokenizer=model, max_length=20, **options)
    alone = [ids_of(document)[: None if "pack" in options else -1] for document in documents(12, 9)]
    loss = network(**next(stream).to("cpu")).loss
    assert loss.item() == pytest.approx(loss_one_by_one(network, alone).item(), rel=1e-5)


def test_the_manuals_loops_give_the_loss_and_gradient_of_unpacked_documents(model, tmp_path):
    files = saved(tmp_path / "a.jsonl", documents(40, 150))
    reference = AutoModelForCausalLM.from_pretrained(model)
    wanted = loss_one_by_one(reference, map(ids_of, documents(40, 150)))
    wanted.backward()
    names = {"name": str(model), "files": files, "device": "cpu"}
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, names)
        assert names["loss"].item() == pytest.approx(wanted.item(), rel=1e-5)
        gradients = ([p.grad for p in m.parameters()] for m in (names["model"], reference))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
        names["model"].zero_grad()


def test_an_object_brings_its_added_tokens_and_its_pad(tokenizer, tmp_path):
    tokenizer.add_special_tokens({"pad_token": "<gap>"})
    tokenizer.add_tokens(["fox"])
    wanted = tokenizer(["fox 7"], padding="max_length", max_length=3)["input_ids"]
    assert encode(["fox 7"], tokenizer=tokenizer, max_length=3)[0].tolist() == wanted
    bare = Tokenizer.from_file(str(tmp_path / "words.json"))
    assert encode(["7"], tokenizer=bare, max_length=2)[0].tolist() == [[WORDS.index("7"), 0]]


FROM_THE_HUB = """
    import sys, tokenstream
    options = {"column": "text", "batch_size": 1, "max_length": 3, "pack": True}
    print(next(tokenstream.Stream(sys.argv[1], tokenizer="org/model", **options)).input_ids)
    try:
        tokenstream.encode([], tokenizer="org/mistyped", max_length=1)
    except tokenstream.FileError as error:
        print(error)
"""


def test_a_hub_id_brings_its_end_of_text_and_then_serves_offline(model, tmp_path, monkeypatch):
    def answer(request):
        path = model / request.path.rpartition("/")[2]
        if not request.path.startswith("/org/model/resolve/"):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if not path.exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": "a" * 40}, b""
        return 200, {"ETag": f'"{path.stem}"', "X-Repo-Commit": "a" * 40}, path.read_bytes()

    source = saved(tmp_path / "a.jsonl", [[7]])
    with Server(answer) as server:
        use_hub(server, monkeypatch, tmp_path / "home")
        online = output_of(start_python(FROM_THE_HUB, source))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for printed in (online, output_of(start_python(FROM_THE_HUB, source))):
        assert printed.startswith(f"{np.array([[*ids_of([7]), 0]])}\n")
        assert "org/mistyped is no file or folder here, and on the Hub" in printed
    next(tmp_path.glob("home/**/snapshots/*/tokenizer_config.json")).unlink()
    assert "org/model is no file" in start_python(FROM_THE_HUB, source).communicate()[1]
