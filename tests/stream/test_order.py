"""The order and its resumption, on seeded random sources, against the rows that were written."""

import json
import random
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest

from tokenstream import SettingsError, Stream

from .support import TABLES, captions, clips, row_ids, texts, write


def random_source(folder, rng):
    """Files of mixed formats, the options to read them with, and the kept captions by row id."""
    rows = []
    for number in range(rng.randint(1, 4)):
        part = clips(rng.randint(1, 60), len(rows))
        for row in part:
            noise = "".join(rng.choices(['"', ",", "\t", "\n", "\r\n", " ", "é", "猫", "a"], k=6))
            row["caption"] = rng.choices([f'{row["id"]} "{noise}', "", " "], [18, 1, 1])[0]
        rows += part
        write(folder / f"part-{number}.{rng.choice(TABLES)}", part)
    rows += clips(1, 10 * len(rows) + 9)
    write(folder / "the-last.csv", rows[-1:])
    least = rng.choice([0, 2])
    kept = {
        position: row["caption"]
        for position, row in enumerate(rows)
        if row["caption"].strip() and row["score"] >= least
    }
    return {"filter": f"score >= {least}" if least else None, "seed": rng.getrandbits(64)}, kept


def world(source, rng, **options):
    size, batch_size = rng.randint(1, 5), rng.randint(1, 9)
    return [
        Stream(
            source,
            batch_size=batch_size,
            rank=rank,
            world_size=size,
            threads=rng.randint(1, 4),
            prefetch=rng.choice([None, 1, 50]),
            **options,
        )
        for rank in range(size)
    ]


def global_order(ranks, steps=None):
    """`strict` fails unless all ranks take the same number of steps."""
    return [row for step in islice(zip(*ranks, strict=True), steps) for row in row_ids(step)]


@pytest.mark.parametrize("seed", range(30))
def test_every_kept_row_comes_once_an_epoch_on_any_ranks_and_threads(tmp_path, seed):
    rng = random.Random(seed)
    options, kept = random_source(tmp_path, rng)
    assert texts(tmp_path, **options) == list(kept.values())

    order = []
    for step in zip(*world(tmp_path, rng, epochs=3, **options), strict=True):
        assert max(map(len, step)) - min(map(len, step)) <= 1
        for batch in step:
            assert batch.text == [kept[row] for row in batch.row_ids]
        order += row_ids(step)
    epochs = np.reshape(order, (3, len(kept))).tolist()
    assert all(sorted(epoch) == list(kept) for epoch in epochs)
    assert len(kept) < 12 or len({tuple(epoch) for epoch in [*epochs, kept]}) == 4
    assert order == row_ids(Stream(tmp_path, batch_size=1000, epochs=3, **options))


@pytest.mark.parametrize("seed", range(30))
def test_resuming_on_other_world_sizes_continues_exactly(tmp_path, seed):
    rng = random.Random(seed)
    options, _ = random_source(tmp_path / "a", rng)
    source = tmp_path / "a"
    if seed % 3 == 0:
        source = {source: rng.uniform(1, 3), write(tmp_path / "b.csv", clips(30)): 1}
    options["epochs"] = rng.choice([2, None])

    order, state = [], None
    for _ in range(4):
        ranks = world(source, rng, **options)
        for stream in ranks if state else []:
            stream.load_state_dict(json.loads(state))
        order += global_order(ranks, rng.randint(0, 6))
        (state,) = {json.dumps(stream.state_dict()) for stream in ranks}

    rest = Stream(source, batch_size=5, **options)
    rest.load_state_dict(json.loads(state))
    order += row_ids(islice(rest, 2000))
    assert (
        order
        == row_ids(islice(Stream(source, batch_size=1, **options), len(order) + 1))[
            : len(order) + bool(options["epochs"])
        ]
    )


def test_the_seed_chooses_the_order(tmp_path):
    path = write(tmp_path / "a.csv", clips(50))
    first, again, other = (row_ids(Stream(path, batch_size=8, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_the_shuffle_leaves_no_trace_of_neighbours(tmp_path):
    count = 20_000
    order = np.array(row_ids(Stream(write(tmp_path / "a.txt", clips(count)), batch_size=count)))
    for other in (np.arange(count), np.roll(order, 1), np.roll(order, 256)):
        assert abs(np.corrcoef(order, other)[0, 1]) < 4 / count**0.5
    # In a true permutation, a row is within 100 of the one before it 1% of the time.
    assert 140 < (np.abs(np.diff(order)) <= 100).sum() < 260


def test_a_short_last_batch_is_split_evenly_or_dropped(tmp_path):
    path = write(tmp_path / "a.csv", clips(14))

    def sizes(**options):
        options |= {"batch_size": 4, "world_size": 3, "epochs": 2}
        return [[len(batch) for batch in Stream(path, rank=rank, **options)] for rank in range(3)]

    assert sizes() == [[4, 1, 4, 1], [4, 1, 4, 1], [4, 0, 4, 0]]
    assert sizes(drop_last=True) == [[4, 4]] * 3


def test_dropping_the_only_batch_is_warned_of(tmp_path):
    path = write(tmp_path / "a.csv", clips(3))
    with pytest.warns(UserWarning, match=r"drop_last.*3 rows.*4"):
        assert not list(Stream(path, batch_size=2, world_size=2, drop_last=True))


def test_a_source_smaller_than_a_batch_feeds_an_endless_stream(tmp_path):
    path = write(tmp_path / "a.txt", clips(3))
    options = {"batch_size": 4, "world_size": 2, "epochs": None, "drop_last": True}
    order = global_order([Stream(path, rank=rank, **options) for rank in (0, 1)], steps=3)
    assert np.sort(np.reshape(order, (8, 3))).tolist() == [[0, 1, 2]] * 8


def test_a_mixture_keeps_its_weights_and_each_source_its_epochs(tmp_path):
    sizes, weights = [40, 7, 25], [5, 2, 1]
    starts = np.cumsum([0, *sizes])
    paths = [write(tmp_path / f"{size}.csv", clips(size)) for size in sizes]
    order = np.array(row_ids(Stream(dict(zip(paths, weights, strict=True)), batch_size=6)))
    for (start, end), weight in zip(pairwise(starts), weights, strict=True):
        is_ours = (start <= order) & (order < end)
        expected = np.arange(1, len(order) + 1) * weight / sum(weights)
        assert np.abs(is_ours.cumsum() - expected).max() < 1.5
        ours, size = order[is_ours], end - start
        for epoch in np.split(ours, range(size, len(ours), size)):
            assert len(set(epoch)) == len(epoch)
    # It ends as soon as the slowest source has been read through.
    assert set(order) == set(range(sum(sizes))) != set(order[:-1])


@pytest.mark.parametrize("mixed", [False, True])
def test_held_out_rows_are_never_trained_on_whatever_the_seed(tmp_path, mixed):
    paths = [write(tmp_path / f"{start}.csv", clips(50, start)) for start in (0, 50)]
    source = dict.fromkeys(paths, 1) if mixed else paths
    held = texts(source, holdout=10, split="holdout", filter="score > 0")
    assert len(set(held)) == 10
    for seed in (1, 2):
        options = {"holdout": 10, "seed": seed, "shuffle": True, "filter": "score > 0"}
        assert sorted(texts(source, split="holdout", **options)) == sorted(held)
        expected = Counter(captions(row for row in clips(100) if row["score"] > 0))
        assert Counter([*set(texts(source, **options)), *held]) == expected


def test_a_stream_carries_on_from_where_it_stands(tmp_path):
    stream = Stream(write(tmp_path / "a.csv", clips(10)), batch_size=2, shuffle=False)
    start = stream.state_dict()
    assert row_ids(islice(stream, 2)) == [0, 1, 2, 3]
    assert row_ids(stream) == [4, 5, 6, 7, 8, 9]
    with pytest.warns(UserWarning, match="reached its end"):
        assert row_ids(stream) == []
    stream.load_state_dict(start)
    assert next(stream).text == ["clip 0", "clip 1"]
    stream.close()
    with pytest.raises(SettingsError, match="closed"):
        next(stream)
