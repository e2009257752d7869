"""Packs and length groups, and the stream that plans them."""

import itertools
import json

import numpy as np
import pytest
import torch

from tests.tts.support import GOLDEN, settings_with
from trainer.compute.world import World
from trainer.data.planned_stream import group_by_length, pack
from trainer.errors import UserError
from trainer.recipes.tts.data import SpeechData, Window
from trainer.recipes.tts.recipe import starting_model

# Clips of 2 to 30 seconds, with their markers and about four tokens of text a second.
SECONDS = np.random.default_rng(0).uniform(2, 30, 8192)
LENGTHS = (SECONDS * 29 + 8).astype(int).tolist()


def stream_with(changes=None, rank=0, size=1):
    settings = settings_with(changes)
    data = SpeechData(settings, starting_model(settings).origin)
    return data.training(World(rank=rank, size=size))


def batches_of(stream, steps):
    return [vars(inputs) for step in itertools.islice(stream, steps) for inputs in step.batches]


@pytest.mark.parametrize(("open_packs", "least"), [(1, 0.95), (8, 0.99)])
def test_packs_are_full_and_hold_every_sample_once(open_packs, least):
    packs = pack([*LENGTHS, 8193], 8192, open_packs)
    assert sorted(itertools.chain(*packs.members)) == list(range(8192))
    assert packs.dropped == [8192]
    assert max(sum(LENGTHS[sample] for sample in members) for members in packs.members) <= 8192
    assert sum(LENGTHS) / (8192 * len(packs.members)) >= least


def test_groups_hold_like_lengths_and_every_sample_within_the_limits():
    groups = group_by_length(LENGTHS, 8192, shortest=100, longest=700, most_samples=32)
    kept = [sample for sample, length in enumerate(LENGTHS) if 100 <= length <= 700]
    assert sorted(itertools.chain(*groups.members)) == kept
    assert len(groups.dropped) == 8192 - len(kept)
    assert max(map(len, groups.members)) == 32
    assert max(np.ptp([LENGTHS[sample] for sample in members]) for members in groups.members) <= 30


@pytest.mark.parametrize("attention", ["flex_attention", "sdpa"])
def test_any_ranks_resume_the_same_batches_from_any_step(attention):
    changes = {"attn_implementation": attention, "gradient_accumulation_steps": 3}
    with stream_with(changes) as alone:
        states, wanted = [], []
        for _ in range(8):
            states.append(json.loads(json.dumps(alone.state_dict())))
            wanted += batches_of(alone, 1)
    assert len({state["source"]["position"] for state in states}) > 2

    changes["gradient_accumulation_steps"] = 1
    ranks = [stream_with(changes, rank, 3) for rank in range(3)]
    for step, state in enumerate(states[:-1]):
        for rank, stream in enumerate(ranks):
            stream.load_state_dict(state)
            torch.testing.assert_close(batches_of(stream, 2), wanted[3 * step + rank :: 3][:2])
        assert ranks[0].state_dict() == ranks[2].state_dict()


def test_a_state_of_version_1_still_gives_its_packs():
    saved = json.loads((GOLDEN / "packed_state_v1.json").read_text())
    with stream_with() as stream:
        stream.load_state_dict(saved["state"])
        assert [inputs.document_lengths() for inputs in next(stream).batches] == saved["next"]


def test_a_step_that_fails_is_neither_counted_nor_passed_over(monkeypatch):
    load, calls = Window.load, itertools.count()

    def failing_once(window, members):
        if next(calls) == 3:  # In the second step, which is prepared while the first trains.
            raise UserError("the mount is gone")
        return load(window, members)

    with stream_with() as whole:
        wanted = batches_of(whole, 3)
    monkeypatch.setattr(Window, "load", failing_once)
    with stream_with() as stream:
        got = batches_of(stream, 1)
        for _ in range(2):
            with pytest.raises(UserError, match="the mount is gone"):
                next(stream)
        stream.load_state_dict(stream.state_dict())
        torch.testing.assert_close(got + batches_of(stream, 2), wanted)


def test_each_visit_to_a_sample_has_new_draws():
    changes = {"batch_tokens": 60, "drop_cond_ratio": 0, "batching.window": 24}
    with stream_with(changes) as stream:
        labels = [batch["labels"].numpy().tobytes() for batch in batches_of(stream, 24)]
    assert len(set(labels)) == 48


def test_another_batch_size_starts_the_window_again(said):
    with stream_with() as before, stream_with({"batch_tokens": 200}) as after:
        next(before)
        after.load_state_dict(before.state_dict())
        with stream_with({"batch_tokens": 200}) as fresh:
            torch.testing.assert_close(batches_of(after, 2), batches_of(fresh, 2))
    assert "Batches are packed, so these have no effect: min_sample_tokens." in said()
    assert "the last 2 batches are used once more" in said()


def test_dropped_samples_are_named_and_counted(said):
    fixed = {"drop_cond_ratio": 0, "use_pinyin_ratio": 1, "language_ratio": 1}
    changes = fixed | {"batch_tokens": 55, "batching.window": 24, "gradient_accumulation_steps": 22}
    with stream_with(changes) as stream:
        assert [next(stream).dropped_samples for _ in range(3)] == [2, 4, 6]
    assert (
        'shard-000000.tar, sample "utt_001" has 56 tokens, and batch_tokens_per_gpu is 55' in said()
    )
    with (
        stream_with({"attn_implementation": "sdpa", "min_sample_tokens": 99}) as stream,
        pytest.raises(UserError, match=r"8 samples in a row are dropped.*min_sample_tokens is 99"),
    ):
        next(stream)
