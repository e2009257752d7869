"""What each step trains on, read back from the tensors that the model would get."""

import csv
import json
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenstream
from tests.science_lm.support import records, settings_with, write_records
from tests.training.support import DATA
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.models.causal_lm.origin import Origin
from trainer.recipes.science_lm.data import ScienceData
from trainer.recipes.science_lm.settings import Stage
from trainer.recipes.science_lm.stream import Curriculum
from trainer.runs.migrations import RENAMED_SETTINGS

# General for three steps, science for four, and then both.
STAGES = [
    {"name": "a", "start": 0, "end": 0.3, "mixture": {"general": 1}},
    {"name": "b", "start": 0.3, "end": 0.7, "mixture": {"science": 1, "general": 0}},
    {"name": "c", "start": 0.7, "end": 1, "mixture": {"general": 1, "science": 3}},
]


@pytest.fixture(scope="module")
def tokenizer(llama):
    return Origin(llama).tokenizer


@pytest.fixture
def data(small, tokenizer):
    def open_data(changes):
        settings = settings_with(small, changes)
        return ScienceData(settings, tokenizer, settings.science_lm.sequence_length)

    return open_data


@pytest.fixture
def staged(sources):
    files = {name: sources[name] for name in ("general", "science")}
    return {"train_files": files, "curriculum_stages": STAGES, "max_steps": 10}


@pytest.fixture
def read(data, tokenizer):
    """The text of each piece of each step, and the state after them."""

    def steps(changes, count, state=None, ranks=1):
        texts = [[] for _ in range(count)]
        for rank in range(ranks):
            with data(changes).training(World(rank=rank, size=ranks)) as stream:
                if state:
                    stream.load_state_dict(state)
                for pieces in texts:
                    for inputs in next(stream).inputs:
                        pieces += map(tokenizer.decode, pieces_of(inputs))
                after = json.loads(json.dumps(stream.state_dict()))
        return texts, after

    return steps


def pieces_of(inputs):
    """A piece is a run of labels, and the token before the first."""
    pieces, previous = [], -100
    for token, label in zip(inputs.input_ids.flatten(), inputs.labels.flatten(), strict=True):
        if label != -100:
            if previous == -100:
                pieces.append([int(token)])
            assert pieces[-1][-1] == token
            pieces[-1].append(int(label))
        previous = label
    return pieces


@pytest.mark.parametrize("prefetch", [0, 5])
def test_a_stage_changes_at_its_exact_step(read, staged, prefetch):
    steps, _ = read(staged | {"prefetch_factor": prefetch}, 10)
    letters = ["".join(sorted({text[0] for text in step})) for step in steps]
    assert letters == ["g"] * 3 + ["s"] * 4 + ["gs"] * 3
    mixed = Counter(text[0] for step in steps[7:] for text in step)
    assert abs(mixed["g"] - mixed.total() / 4) <= 1


def test_no_document_is_lost_or_repeated_at_a_boundary(read, staged, sources):
    steps, _ = read(staged, 10)
    for name in ("general", "science"):
        seen = [text for step in steps for text in step if text[0] == name[0]]
        # With room for one document a step, a source gives its documents in its own order.
        alone = {"train_files": {name: sources[name]}, "sequence_length": 48}
        alone |= {"micro_batch_size": 1, "gradient_accumulation_steps": 1}
        order = [text for step in read(alone, len(seen))[0] for text in step]
        assert sorted(seen) == sorted(set(order[: len(seen)]))


@pytest.mark.parametrize("stop", [2, 3, 8])
def test_a_resume_on_two_ranks_continues_the_same_steps(read, staged, stop):
    whole, end = read(staged, 10)
    _, state = read(staged, stop)
    halved = staged | {"gradient_accumulation_steps": 1, "prefetch_factor": 4}
    assert read(halved, 10 - stop, state, ranks=2) == (whole[stop:], end)


def test_an_epoch_has_every_document_once_and_none_that_is_held_out(read, data, sources):
    one = {
        "train_files": sources["papers"],
        "micro_batch_size": 1,
        "gradient_accumulation_steps": 1,
    }
    first, state = read(one, 80)
    # Another batch and length, from the middle of a window.
    rest, _ = read(one | {"sequence_length": 64}, 120, state)
    trained = [text for step in first + rest for text in step][:295]
    held = [document.text for _, window in data(one).held_out() for document in window]
    assert len(held) == 5
    assert sorted(trained + held) == sorted(r["text"] for r in records(300, "p", 3))


def test_a_long_document_trains_whole_across_steps_and_a_resume(read, tmp_path, said):
    text = " ".join(map(str, range(100)))
    long = {"train_files": write_records(tmp_path / "long.jsonl", [{"text": text}])}
    long |= {"evaluation.holdout": 0, "sequence_length": 30}
    first, state = read(long, 1)
    rest, end = read(long, 2, state)
    pieces = [piece for step in first + rest for piece in step][:10]
    assert pieces[0] + "".join(piece[1:] for piece in pieces[1:]) == text
    assert end["sources"]["corpus"]["counts"]["split_documents"] == 2
    assert "290 tokens is longer than sequence_length=30" in said()


def test_bad_records_are_named_and_counted(data, tmp_path, said):
    rows = [
        {"text": "good", "domain": " Physics"},
        {"text": "µµ", "equation_spans": [[0, 4]]},
        {"text": "flat", "citation_spans": [0, 2]},
        {"text": "odd", "domain": "alchemy"},
        {"text": ""},
    ]
    changes = {"train_files": write_records(tmp_path / "a.jsonl", rows), "evaluation.holdout": 0}
    with data(changes).training(World()) as stream:
        step = next(stream)
    counts, epochs = step.counts, step.counts["documents"] / 2
    assert counts["bad_records"] == pytest.approx(2 * epochs, abs=3) and epochs > 10
    assert counts["unknown_domains"] == pytest.approx(epochs, abs=1)
    assert {int(domain) for inputs in step.inputs for domain in inputs.domains} == {0}
    for message in (
        r"line 2 is dropped.*\[0, 4\], which is no range of its 2 characters",
        "line 3 is dropped.*citation_spans must be a list of",
        "line 4: the domain 'alchemy' is none of",
        "besides 1 empty",
    ):
        assert len(re.findall(message, said())) == 1


def test_a_source_of_bad_records_stops_the_run(read, tmp_path):
    files = write_records(tmp_path / "a.jsonl", [{"text": "a", "equation_spans": [[1, 0]]}])
    with pytest.raises(UserError, match="Every record of a source"):
        read({"train_files": files, "evaluation.holdout": 0}, 1)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_annotations_are_read_from_any_format(data, tmp_path, suffix):
    rows = [
        {"text": "a $b$ c", "domain": "Earth Science", "equation_spans": [[0, 1]]},
        {"text": "a $b$ c", "domain": None, "equation_spans": []},
        {"text": "a $b$ c", "domain": None, "equation_spans": None},
    ]
    path = write_records(tmp_path / f"rows.{suffix}", rows)
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    if suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    [(_, documents)] = data({"eval_files": path, "evaluation.holdout": None}).held_out()
    found = [(d.domain, d.tokens.in_equation.nonzero()[0].tolist()) for d in documents]
    assert found == [(5, [0]), (-1, []), (-1, [2, 3, 4])]


def test_other_sources_stop_a_resume(read, staged):
    _, state = read(staged, 1)
    with pytest.raises(tokenstream.StateError, match="sources were general, science"):
        read({}, 1, state)


@pytest.mark.parametrize("steps", [7, 100, 100_000])
def test_a_step_belongs_to_the_stage_around_its_fraction(steps):
    for percent in range(1, 100):
        edge = percent / 100
        stages = [Stage(name="b", start=edge, end=1), Stage(name="a", start=0, end=edge)]
        curriculum, first = Curriculum(stages, ["one"], steps), -(-percent * steps // 100)
        assert (curriculum.at(first - 1).name, curriculum.at(first).name) == ("a", "b")


def test_the_usual_mixtures(read):
    steps, _ = read({"max_steps": 10, "micro_batch_size": 8}, 10)
    shares = {(0, 2): (6, 3, 1, 0), (2, 5): (2, 6, 1, 1), (5, 8): (1, 2.5, 5.5, 1)}
    for (start, stop), tenths in (shares | {(8, 10): (1.5, 3, 2.5, 3)}).items():
        seen = Counter(text[0] for step in steps[start:stop] for text in step)
        wanted = [seen.total() * share / 10 for share in tenths]
        assert [seen[letter] for letter in "gsrp"] == pytest.approx(wanted, abs=1.5)


def test_a_stored_state_of_version_1_goes_on_as_it_did(read):
    stored = json.loads((DATA / "science_lm/stream-state-1.json").read_text())
    renamed = RENAMED_SETTINGS["science_lm"]
    changes = {renamed.get(key, key): value for key, value in stored["settings"].items()}
    changes["train_files"] = DATA / "science_lm/corpus.jsonl"
    assert read(changes, 2, stored["state"])[0] == stored["next_steps"]
