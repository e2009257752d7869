"""set_epoch, len and batch.epoch, against one long loop over all the epochs."""

import json
import random
import warnings
from itertools import islice

import pytest

from tokenstream import StateError, Stream

from .support import FIXTURES, clips, row_ids, write

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "a.csv", clips(23))


def steps(batches):
    return [(batch.epoch, batch.row_ids.tolist()) for batch in batches]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("is_mixture", [False, True])
def test_a_loop_per_epoch_equals_one_loop_over_all(source, seed, is_mixture):
    draw = random.Random(seed)
    if is_mixture:
        source = {source: draw.random() + 0.1, write(source.with_name("b.csv"), clips(7)): 0.3}
    ranks = draw.randint(1, 3)
    options = {"batch_size": draw.randint(1, 7), "drop_last": seed % 2 == 0, "world_size": ranks}
    options["rank"] = draw.randrange(ranks)
    whole, stream = Stream(source, epochs=3, **options), Stream(source, **options)
    expected, found = steps(whole), []
    assert len(whole) == len(expected)
    for epoch in range(3):
        stream.set_epoch(epoch)
        loop = steps(stream)
        assert [number for number, _ in loop] == [epoch] * len(stream)
        found += loop
    assert found == expected


def test_each_epoch_of_a_mixture_completes_every_source_once_more(source, tmp_path):
    mixture = {source: 3, write(tmp_path / "b.csv", clips(5)): 1}
    stream, found = Stream(mixture, batch_size=4), []
    for epoch in range(3):
        stream.set_epoch(epoch)
        batches = list(stream)
        assert [batch.epoch for batch in batches] == [epoch] * len(stream)
        found += row_ids(batches)
        assert min(found.count(row) for row in range(28)) == epoch + 1
    assert found == row_ids(Stream(mixture, batch_size=4, epochs=3))


def test_an_endless_stream_has_epochs_but_no_length(source):
    stream = Stream(source, batch_size=10, epochs=None)
    assert stream
    with pytest.raises(TypeError, match="epochs=None"):
        len(stream)
    first = list(islice(stream, 6))
    assert [batch.epoch for batch in first] == [0, 0, 0, 1, 1, 2]
    # Frameworks call this before every stretch of steps, and it must repeat nothing.
    stream.set_epoch(0), stream.set_epoch(1)
    assert row_ids([*first, next(stream)]) == row_ids(Stream(source, batch_size=1, epochs=4))[:70]


def test_a_finished_stream_warns_until_it_is_started_again(source):
    stream = Stream(source, batch_size=5)
    first = row_ids(islice(stream, len(stream)))
    with pytest.warns(UserWarning, match="reached its end.*set_epoch"):
        assert not list(stream)
    stream.set_epoch(0)
    next(stream)
    stream.set_epoch(0)
    assert row_ids(stream) == first


def test_loops_that_overlap_warn(source):
    with pytest.warns(UserWarning, match="epochs=3, so they overlap"):
        Stream(source, batch_size=5, epochs=3).set_epoch(1)


@pytest.mark.parametrize("stop", range(1, 15))
def test_a_resume_repeats_nothing_whichever_epoch_the_loops_begin_with(source, stop):
    def loops(stream, first):
        for epoch in range(first, 3):
            stream.set_epoch(epoch)
            yield from stream

    stopped = Stream(source, batch_size=5)
    before = list(islice(loops(stopped, 0), stop))
    state = json.loads(json.dumps(stopped.state_dict()))
    assert state == stopped.state_dict(after=before[-1])
    for first in {0, before[-1].epoch}:
        resumed = Stream(source, batch_size=5)
        resumed.load_state_dict(state)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            after = list(loops(resumed, first))
        assert steps(before + after) == steps(Stream(source, batch_size=5, epochs=3))
        assert len(said) == before[-1].epoch - first


def test_a_version_2_state_resumes_within_its_epoch():
    saved = json.loads((FIXTURES / "v2/state.json").read_text())
    stream = Stream(FIXTURES / "v1/jsonl-shards", batch_size=1)
    stream.load_state_dict(saved["state"])
    assert row_ids(stream) == saved["next_rows"]
    with pytest.raises(StateError, match="epoch cannot be -1"):
        stream.load_state_dict({**saved["state"], "epoch": -1})
