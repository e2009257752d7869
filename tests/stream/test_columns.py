"""Parquet's types, extra columns, columns of ids, and filters."""

import datetime
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenstream import DataError, SettingsError

from .support import captions, clips, in_order, row_ids, save, texts, values, write

TEXTS = [f"café {n % 40}" for n in range(300)]


def parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, row_group_size=128, data_page_size=256, **options)
    return path


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_every_parquet_codec_and_encoding(tmp_path, codec, encoding):
    options = {"compression": codec, "use_dictionary": not encoding, "column_encoding": encoding}
    for version in ("1.0", "2.0"):
        path = tmp_path / f"{version}.parquet"
        parquet(path, {"caption": [None, *TEXTS]}, data_page_version=version, **options)
        assert texts(path) == TEXTS


@pytest.mark.parametrize(
    "kind",
    [
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
def test_every_parquet_type_of_text(tmp_path, kind):
    path = parquet(tmp_path / "a.parquet", {"caption": pa.array(TEXTS).cast(kind)})
    assert texts(path) == TEXTS
    assert texts(path, filter="caption LIKE '%é 39'") == ["café 39"] * 7


def test_bad_parquet_is_named(tmp_path):
    path = parquet(tmp_path / "a.parquet", {"caption": [b"cat", b"caf\xe9"], "x": [[0.5], []]})
    with pytest.raises(DataError, match=r"a\.parquet, row 2: .*not valid UTF-8"):
        texts(path)
    assert texts(path, skip_bad_rows=True) == ["cat"]
    with pytest.raises(DataError, match=r'a\.parquet: column "x" holds List'):
        texts(path, columns=["x"])
    with pytest.raises(DataError, match=r"cut\.parquet: the file is cut short"):
        texts(save(tmp_path / "cut.parquet", path.read_bytes()[:-9]))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_extra_columns_are_typed_arrays_that_follow_their_rows(tmp_path, suffix):
    rows = [
        row | {"odd": bool(n % 2), "zip": f"{n:03}", "codes": [n] * (n % 3), "gap": n or None}
        for n, row in enumerate(clips(20))
    ]
    kinds = {"id": "i", "score": "f", "odd": "b", "zip": "O", "codes": "O", "gap": "f"}
    path = write(tmp_path / f"a.{suffix}", rows)
    rows[0]["gap"] = math.nan
    for batch in in_order(path, columns=list(kinds), shuffle=True, batch_size=6):
        assert {name: array.dtype.kind for name, array in batch.columns.items()} == kinds
        for name, array in batch.columns.items():
            for value, row in zip(array, batch.row_ids, strict=True):
                np.testing.assert_array_equal(value, rows[row][name])


def test_a_columns_type_follows_from_all_its_rows(tmp_path):
    rows = [{"caption": "cat", "n": 1}] * 100_000 + [{"caption": "dog", "n": 2.5}]
    assert values(write(tmp_path / "a.csv", rows), "n")[-2:] == [1.0, 2.5]


def test_a_shard_of_missing_scores_leaves_the_column_numeric(tmp_path):
    save(tmp_path / "a.csv", "caption,score\ncat,NaN\ndog,NA\n")
    save(tmp_path / "b.csv", "caption,score\neel,4.5\n")
    assert texts(tmp_path, filter="score > 4") == ["eel"]
    assert values(tmp_path / "a.csv", "score") == ["NaN", "NA"]


def test_a_shard_that_lacks_a_column_is_named(tmp_path):
    write(tmp_path / "a.csv", clips(2))
    save(tmp_path / "b.csv", "caption\ncat\n")
    for option in ({"columns": ["score"]}, {"filter": "score > 1"}):
        with pytest.raises(DataError, match=r'b\.csv: no column "score"'):
            texts(tmp_path, **option)


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_integer_lists_make_token_batches(tmp_path, suffix):
    path = write(tmp_path / f"a.{suffix}", [{"ids": ids} for ids in ([1, 2, 3, 4], [], [2**40])])
    (batch,) = in_order(path, column="ids")
    assert batch.input_ids.tolist() == [[1, 2, 3, 4], [2**40, 0, 0, 0]]
    (batch,) = in_order(path, column="ids", max_length=3, pad_id=-100, padding_side="left")
    assert batch.input_ids.tolist() == [[1, 2, 3], [-100, -100, 2**40]]
    assert batch.attention_mask.tolist() == [[1, 1, 1], [0, 0, 1]]


FILTERS = {
    "score > 3.5": lambda row: row["score"] > 3.5,
    "SCORE >= 1 and not id % 3 = 0": lambda row: row["score"] >= 1 and row["id"] % 3,
    "id BETWEEN 5 AND 9 OR id IN (20, 21)": lambda row: row["id"] in (5, 6, 7, 8, 9, 20, 21),
    "length(caption) > 6 AND caption NOT LIKE '%0'": lambda row: row["id"] > 9 and row["id"] % 10,
    "caption <> 'max(id)' -- a remark": lambda row: True,
    "CAST(id AS VARCHAR(10)) = '7'": lambda row: row["id"] == 7,
    '"the rank" > 20': lambda row: (row["the rank"] or 0) > 20,
    '"the rank" IS NULL': lambda row: row["the rank"] is None,
    "caption > '' AND (id = 7 OR id >= 2.5e1 OR id <> 3 AND score = 1.5)": lambda row: (
        row["id"] in (7, 13, 23) or row["id"] >= 25
    ),
    "true": lambda row: True,
}


@pytest.mark.parametrize("suffix", ["csv", "jsonl.zst", "parquet"])
@pytest.mark.parametrize("sql", FILTERS)
def test_filters_agree_with_python(tmp_path, suffix, sql):
    rows = [row | {"the rank": row["id"] if row["id"] % 4 else None} for row in clips(30)]
    stream = in_order(write(tmp_path / f"a.{suffix}", rows), filter=sql)
    kept = [row["id"] for row in rows if FILTERS[sql](row)]
    assert row_ids(stream) == kept
    assert stream.skipped["filtered"] == 30 - len(kept)


def test_a_filter_reads_parquet_types_that_batches_cannot_hold(tmp_path):
    days = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
    columns = {"caption": captions(clips(3)), "day": days, "size": [{"w": w} for w in (9, 9, 1)]}
    path = parquet(tmp_path / "a.parquet", columns)
    assert texts(path, filter="day > DATE '2024-01-01' AND size.w > 5") == ["clip 1"]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("scroe > 1", 'no column "scroe"; the columns are "id", "caption", "score"'),
        ('caption = "clip 1"', "single quotes"),
        ("score >", "filter 'score >'"),
        ("score + 1", "true or false"),
        ("score > avg(score)", "across rows"),
        ("id IN (SELECT 1)", "across rows"),
        *[
            (sql, r'a\.csv, line 2 has "clip 0"')
            for sql in ("caption > 3", "caption > 4.5", "-.5 < caption", "caption = 7")
        ],
    ],
)
def test_a_wrong_filter_is_explained(tmp_path, sql, cause):
    with pytest.raises(SettingsError, match=cause):
        texts(write(tmp_path / "a.csv", clips(3)), filter=sql)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_score_of_nan_is_a_gap_to_a_filter(tmp_path, suffix):
    scores = {"low": 1.0, "unscored": float("nan"), "high": 5.0}
    rows = [{"caption": caption, "score": score} for caption, score in scores.items()]
    path = write(tmp_path / f"clips.{suffix}", rows)
    assert texts(path, filter="score > 4.5") == ["high"]
    assert texts(path, filter="score IS NULL") == ["unscored"]
