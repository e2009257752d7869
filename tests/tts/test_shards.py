"""tokenstream.CodeStream, against shards that the standard library writes and reads."""

import gzip
import json
import os
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.tts.support import GOLDEN, golden_samples, npy, write_data, write_shard
from tokenstream import CodeStream, DataChangedError, DataError, StateError, Stream

MANIFEST = GOLDEN / "data/data.lst"
CODES = np.arange(12, dtype=np.int16).reshape(3, 4)


def golden(manifests=MANIFEST, **options):
    return CodeStream(manifests, root=GOLDEN, **options)


def opened(folder, **options):
    return CodeStream(folder / "data.lst", batch_size=100, shuffle=False, **options)


def test_upstreams_shards_read_as_the_standard_library_reads_them():
    [batch], wanted = golden(batch_size=20, shuffle=False), golden_samples()
    assert batch.ids == list(wanted)
    for index, (label, codes) in enumerate(wanted.values()):
        assert (batch.labels[index], batch.lengths[index]) == (label, codes.shape[1])
        np.testing.assert_array_equal(batch.codes(index), codes, strict=True)


def test_each_epoch_has_each_sample_as_often_as_it_is_repeated():
    stream = golden({MANIFEST: 2, GOLDEN / "data/dev.lst": 3}, batch_size=39, epochs=2)
    first, second = (batch.ids for batch in stream)
    wanted = {f"utt_{number:03d}": 2 if number < 7 else 5 for number in range(12)}
    assert Counter(first) == Counter(second) == wanted
    assert first != second


def test_the_order_is_a_streams(tmp_path):
    (tmp_path / "rows.txt").write_text("row\n" * 12)
    options = {"batch_size": 5, "seed": 3, "epochs": 2, "rank": 1, "world_size": 2}
    streams = (golden(**options), Stream(tmp_path / "rows.txt", **options))
    ours, theirs = ([batch.row_ids.tolist() for batch in stream] for stream in streams)
    assert ours == theirs


def test_more_ranks_than_shards_resume_one_ranks_state():
    alone = golden(batch_size=6, epochs=None)
    next(alone)
    state = json.loads(json.dumps(alone.state_dict()))
    ranks = [golden(batch_size=2, epochs=None, rank=rank, world_size=3) for rank in range(3)]
    for stream in ranks:
        stream.load_state_dict(state)
    for _ in range(4):
        whole, parts = next(alone), [next(stream) for stream in ranks]
        assert whole.ids == [name for part in parts for name in part.ids]
        assert list(whole.positions) == [place for part in parts for place in part.positions]
    with pytest.raises(StateError, match="repeats"):
        golden({MANIFEST: 2}, batch_size=6).load_state_dict(state)


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_any_id_and_any_integer_layout(tmp_path, tar_format):
    members = {
        "a.b.c": CODES,
        "山" * 70: np.asfortranarray(CODES),
        "speaker/1": CODES.astype(">i4"),
        "./folder/7": CODES.astype(np.uint8),
        "._a.b.c": b"what macOS adds",
    }
    names = ["a.b.c", "山" * 70, "speaker/1", 7, "without codes"]
    labels = [{"id": name, "text": "", "score": float("nan")} for name in names]
    (tmp_path / "data.lst").write_text(write_shard(tmp_path, "s", members, labels, tar_format))
    stream = opened(tmp_path)
    [batch] = stream
    assert (batch.ids, stream.unused_labels) == (list(map(str, names[:4])), 1)
    assert all(np.array_equal(batch.codes(index), CODES) for index in range(4))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_as_windows_saves_them(tmp_path, encoding):
    write_data(tmp_path, {"a": CODES, "b": CODES})
    for path in (tmp_path / "data.lst", tmp_path / "shard.jsonl"):
        path.write_bytes(path.read_text().replace("\n", " \r\n\r\n").encode(encoding))
    assert [label["text"] for label in next(opened(tmp_path)).labels] == ["text of a", "text of b"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CODES + 1, "has the code 12, but codes go from 0 to 11"),
        (CODES - 1, "has the code -1"),
        (CODES.T, "has 4 codebooks, but 3 are expected"),
        (CODES[0], r"has the shape \(4,\)"),
        (CODES[:, :0], r"has the shape \(3, 0\)"),
        (CODES / 2, 'holds values of the type "<f8"'),
        (CODES.astype(object), 'holds values of the type "|O"'),
        (npy(CODES)[:-2], "holds 11 values"),
        (b"text", "is not a NumPy array file"),
    ],
    ids=range(9),
)
def test_a_bad_array_names_its_shard_and_sample(tmp_path, content, cause):
    write_data(tmp_path, {"good": CODES, "bad.1": content, "last": CODES})
    with pytest.raises(DataError, match=f'shard.tar: sample "bad.1" {cause.replace("|", ".")}'):
        opened(tmp_path, codebooks=3, codebook_size=12)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"id": "b", "text": ""}], r'shard.tar: sample "a" has no label in .*shard.jsonl'),
        ([{"id": "a", "text": None}], 'shard.jsonl, line 1: .* sample "a" has no "text"'),
        ([{"text": ""}], 'line 1: the label has no "id"'),
        ([{"id": "a", "text": t} for t in "xy"], "line 2: .* another label on line 1"),
        ([["a"]], "line 1: invalid JSON"),
    ],
)
def test_a_bad_label_is_named(tmp_path, labels, message):
    write_data(tmp_path, {"a": CODES}, labels)
    with pytest.raises(DataError, match=message):
        opened(tmp_path)


def test_a_tar_that_is_cut_anywhere_is_refused(tmp_path):
    write_data(tmp_path, {"a": CODES, "b": CODES})
    tar = tmp_path / "shard.tar"
    whole = tar.read_bytes()
    with tarfile.open(tar) as archive:
        a, b = archive.getmembers()
    for size in range(0, b.offset_data + 1024, 64):
        tar.write_bytes(whole[:size])
        sample = "b" if size >= b.offset_data else "a"
        place = f'sample "{sample}"' if size >= a.offset_data else "first sample"
        with pytest.raises(DataError, match=f"shard.tar: .*cut short.* {place}"):
            opened(tmp_path)
    tar.write_bytes(gzip.compress(whole))
    with pytest.raises(DataError, match="compressed"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("my shard.tar shard.jsonl 1 1", "no space in a path"),
        ("x.tar shard.jsonl 1 1", "no file x"),
    ],
)
def test_a_bad_manifest_line_is_named(tmp_path, line, cause):
    (tmp_path / "data.lst").write_text(f"\n{line}\n")
    with pytest.raises(DataError, match=f"data.lst, line 2: .*{cause}"):
        opened(tmp_path)


def test_changed_codes_or_labels_are_noticed(tmp_path):
    write_data(tmp_path, {"a": CODES})
    stream = opened(tmp_path)
    state, batch = stream.state_dict(), next(stream)
    write_data(tmp_path, {"a": CODES + 1})
    with pytest.raises(DataChangedError, match=r"shard\.tar"):
        batch.codes(0)
    for codes, text in ((CODES + 1, "text of a"), (CODES, "other")):
        write_data(tmp_path, {"a": codes}, [{"id": "a", "text": text}])
        with pytest.raises(DataChangedError, match=r"shard\.tar has changed"):
            opened(tmp_path).load_state_dict(state)
    write_data(tmp_path, {"a": CODES})
    opened(tmp_path).load_state_dict(state)


def test_an_index_is_reused_and_rebuilt_wherever_it_is_damaged(tmp_path):
    write_data(tmp_path, {"a": CODES, "b": CODES + 1})
    wanted = next(opened(tmp_path, cache_dir=tmp_path / "cache")).labels
    [index] = Path(tmp_path, "cache").rglob("*.samples")
    whole = index.read_bytes()
    os.utime(index, (0, 0))
    opened(tmp_path, cache_dir=tmp_path / "cache")
    assert index.stat().st_mtime == 0
    for place in range(0, len(whole), 3):
        index.unlink()
        index.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        batch = next(opened(tmp_path, cache_dir=tmp_path / "cache"))
        assert (batch.labels, batch.codes(1).tolist()) == (wanted, (CODES + 1).tolist())
