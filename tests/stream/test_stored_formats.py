"""What version 1 wrote must keep its meaning. Never regenerate these fixtures; add new ones."""

import json
from itertools import islice

import pytest

from tokenstream import Stream

from .support import FIXTURES, WORDS, captions, clips, command, in_order, row_ids

V1 = FIXTURES / "v1"
SAVED = json.loads((V1 / "states.json").read_text())


@pytest.mark.parametrize("name", SAVED)
def test_a_state_resumes_at_the_same_rows(name):
    saved = SAVED[name]
    source = {V1 / path: weight for path, weight in saved["source"].items()}
    stream = Stream(source, batch_size=1, **saved["options"])
    stream.load_state_dict(saved["state"])
    assert row_ids(islice(stream, len(saved["next_rows"]))) == saved["next_rows"]


@pytest.mark.parametrize("folder", ["parquet-shards", "jsonl-shards"])
def test_prepared_shards_verify_and_stream(folder):
    assert command("verify", V1 / folder).out == "OK: 24 rows in 2 files.\n"
    (batch,) = in_order(V1 / folder, tokenizer=V1 / "tokenizer.json", max_length=2)
    assert sorted(batch.text) == sorted(captions(clips(24)))
    assert [" ".join(WORDS[id] for id in ids) for ids in batch.input_ids] == batch.text
