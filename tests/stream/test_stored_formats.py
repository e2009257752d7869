"""What each version wrote must keep its meaning. Never regenerate these fixtures; add new ones."""

import json
from itertools import islice

import pytest

from tokenstream import Stream

from .support import FIXTURES, WORDS, captions, clips, command, in_order, row_ids, write

V1 = FIXTURES / "v1"
SAVED = json.loads((V1 / "states.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_a_state_resumes_at_the_same_rows(name):
    saved = SAVED[name]
    source = {V1 / path: weight for path, weight in saved["source"].items()}
    stream = Stream(source, batch_size=1, **saved["options"])
    stream.load_state_dict(saved["state"])
    assert row_ids(islice(stream, len(saved["next_rows"]))) == saved["next_rows"]


def test_a_version_3_state_resumes_and_knows_its_held_out_rows():
    saved = json.loads((FIXTURES / "v3/state.json").read_text())
    stream = Stream(V1 / "source", batch_size=1, **saved["options"])
    stream.load_state_dict(saved["state"])
    assert stream.state_dict() == saved["state"]
    assert row_ids(stream) == saved["next_rows"]


@pytest.mark.parametrize("folder", ["parquet-shards", "jsonl-shards"])
def test_prepared_shards_verify_and_stream(folder):
    assert command("verify", V1 / folder).out == "OK: 24 rows in 2 files.\n"
    (batch,) = in_order(V1 / folder, tokenizer=V1 / "tokenizer.json", max_length=2)
    assert sorted(batch.text) == sorted(captions(clips(24)))
    assert [" ".join(WORDS[id] for id in ids) for ids in batch.input_ids] == batch.text


def test_a_state_that_counted_a_linked_file_twice_goes_on_as_it_began(tmp_path):
    (tmp_path / "data").mkdir()
    files = [write(tmp_path / "data/a.csv", clips(9)), tmp_path / "data/b.csv"]
    files[1].symlink_to(files[0])
    both = Stream([files[0], files[0]], batch_size=4)
    next(both)
    with pytest.warns(UserWarning, match="left out .*b.csv"):
        stream = Stream(tmp_path / "data", batch_size=4)
    with pytest.warns(UserWarning, match="counts repeated files"):
        stream.load_state_dict(both.state_dict())
    assert row_ids(stream) == row_ids(both)
