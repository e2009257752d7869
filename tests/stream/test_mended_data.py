"""Continuing from a state after its data has changed."""

import json
from itertools import islice

import pytest

from tokenstream import CodeStream, DataChangedError, StateError, Stream

from .support import FIXTURES, clips, in_order, row_ids, save, texts, write

pytestmark = pytest.mark.filterwarnings("error")


def state_after(rows, source, **options):
    stream = Stream(source, batch_size=1, epochs=None, **options)
    list(islice(stream, rows))
    return json.loads(json.dumps(stream.state_dict()))


def continued(state, source, **options):
    stream = Stream(source, batch_size=1, epochs=None, **options)
    stream.load_state_dict(state, allow_changed_data=True)
    return stream


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_a_mended_row_keeps_the_exact_place(tmp_path, name):
    rows = clips(20)
    path = write(tmp_path / name, rows)
    state = state_after(47, path)
    expected = row_ids(Stream(path, batch_size=1, epochs=4))[47:]
    rows[13]["caption"] = "mended"
    write(path, rows)
    with pytest.raises(DataChangedError) as raised:
        Stream(path, batch_size=1).load_state_dict(state)
    assert raised.value.option == "allow_changed_data"
    found = [batch.text[0] for batch in islice(continued(state, path), 33)]
    assert found == [rows[row]["caption"] for row in expected]


def test_other_settings_must_still_match(tmp_path):
    state = state_after(3, write(tmp_path / "a.csv", clips(20)))
    with pytest.raises(StateError, match="seed=0") as raised:
        continued(state, write(tmp_path / "a.csv", clips(20, 1)), seed=1)
    assert raised.value.option is None


@pytest.mark.parametrize(("count", "epoch", "row"), [(19, 5, 7), (40, 5, 7), (6, 6, 0)])
def test_more_or_fewer_rows_keep_the_epoch_and_the_rows_into_it(tmp_path, count, epoch, row):
    state = state_after(107, write(tmp_path / "a.csv", clips(20)), shuffle=False)
    batch = next(continued(state, write(tmp_path / "a.csv", clips(count)), shuffle=False))
    assert (batch.epoch, batch.text) == (epoch, [f"clip {row}"])


def test_a_mixture_with_a_new_file_keeps_its_epoch(tmp_path):
    mixture = {
        write(tmp_path / "a/0.csv", clips(9)).parent: 1,
        write(tmp_path / "b.csv", clips(4)): 2,
    }

    def epochs(stream, count):
        return [batch.epoch for batch in islice(stream, count)]

    state = state_after(epochs(Stream(mixture, batch_size=1, epochs=4), 200).index(3) + 5, mixture)
    write(tmp_path / "a/1.csv", clips(5))
    whole = epochs(Stream(mixture, batch_size=1, epochs=None), 400)
    assert epochs(continued(state, mixture), 80) == whole[whole.index(3) + 5 :][:80]


@pytest.fixture
def held(tmp_path):
    """A file, a state saved from it, and the numbers of its held-out rows."""
    path = write(tmp_path / "a.csv", clips(40))
    return (
        path,
        state_after(5, path, holdout=6),
        row_ids(in_order(path, holdout=6, split="holdout")),
    )


def test_rows_may_be_mended_on_both_sides_of_a_holdout(held):
    path, state, numbers = held
    rows = clips(40)
    rows[numbers[0]]["caption"] = "mended, and held out"
    rows[min(set(range(40)) - set(numbers))]["caption"] = "mended"
    stream = continued(state, write(path, rows), holdout=6)
    assert set(row_ids(islice(stream, 99))) == set(range(40)) - set(numbers)


def test_no_change_moves_a_held_out_row_into_training(held):
    path, state, numbers = held
    refused = 0
    for gone in range(40):
        for added in ([], clips(1, 99), clips(2, 99)):
            write(path, [*clips(gone), *clips(39 - gone, gone + 1), *added])
            try:
                stream = continued(state, path, holdout=6)
            except DataChangedError as error:
                assert error.option is None
                refused += 1
            else:
                trained = {batch.text[0] for batch in islice(stream, 80)}
                assert trained.isdisjoint(f"clip {number}" for number in numbers)
    assert 0 < refused < 120


def test_another_number_of_rows_may_not_hold_out_rows_that_were_trained_on(held):
    path, state, numbers = held
    write(path, [row for row in clips(40) if row["id"] not in numbers])
    with pytest.raises(DataChangedError, match="were 40 rows and there are now 34"):
        continued(state, path, holdout=6)


def test_held_out_ids_are_recognised_too(tmp_path):
    rows = [{"caption": [n, n]} for n in range(30)]
    state = state_after(1, write(tmp_path / "a.parquet", rows), holdout=4)
    with pytest.raises(DataChangedError, match=r"a\.parquet, row \d+: this row was held out"):
        continued(state, write(tmp_path / "a.parquet", rows[::-1]), holdout=4)


def test_an_earlier_state_continues_and_says_what_it_cannot_check(held):
    path, state, _ = held
    del state["rows"], state["held_out"]
    state |= {"version": 1, "data": [run[:2] for run in state["data"]]}
    write(path, clips(40, 1))
    with pytest.warns(UserWarning, match="does not record its held-out rows"):
        assert continued(state, path, holdout=6).state_dict()["position"] == 5


def test_a_changed_header_is_a_change(tmp_path):
    path = save(tmp_path / "a.csv", "caption,title\na,b\n")
    state = state_after(1, path)
    assert texts(save(path, "title,caption\na,b\n")) == ["b"]
    with pytest.raises(DataChangedError, match=r"a\.csv has changed"):
        Stream(path, batch_size=1).load_state_dict(state)


def test_a_renamed_partition_is_a_change_if_its_column_is_read(tmp_path):
    folder = write(tmp_path / "lang=de/a.csv", clips(3)).parent
    read, unread = state_after(1, tmp_path, columns=["lang"]), state_after(1, tmp_path)
    folder.rename(tmp_path / "lang=en")
    Stream(tmp_path, batch_size=1).load_state_dict(unread)
    with pytest.raises(DataChangedError, match=r"a\.csv has changed"):
        Stream(tmp_path, batch_size=1, columns=["lang"]).load_state_dict(read)


def test_a_code_stream_continues_in_its_epoch(tmp_path):
    root = FIXTURES.parent / "codebook-tts"
    lines = (root / "data/data.lst").read_text().splitlines()

    def opened(lines):
        manifest = save(tmp_path / "a.lst", "\n".join(lines))
        return CodeStream(manifest, root=root, batch_size=1, epochs=None)

    both, one = opened(lines), opened(lines[:1])
    list(islice(both, 3 * both.num_rows + 1))
    with pytest.raises(DataChangedError):
        one.load_state_dict(both.state_dict())
    one.load_state_dict(both.state_dict(), allow_changed_data=True)
    assert next(one).positions[0] == 3 * one.num_rows + 1
