"""Parquet's types, extra columns, columns of ids, and filters."""

import datetime
import math
import random
from decimal import Decimal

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


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_threads_share_the_pages_of_a_large_column(tmp_path, version):
    texts_written = [f"{n} " * 50 if n % 7 else None for n in range(24_000)]
    ids = [list(range(n, n + 1 + n % 60)) for n in range(24_000)]
    path = tmp_path / "a.parquet"
    options = {"row_group_size": 15_000, "data_page_size": 50_000, "write_page_checksum": True}
    options |= {"data_page_version": version, "use_dictionary": ["caption"], "compression": "none"}
    pq.write_table(pa.table({"caption": texts_written, "ids": ids}), path, **options)
    assert texts(path, threads=3) == [text for text in texts_written if text]
    stream = in_order(path, column="ids", threads=3, batch_size=4096)
    assert [n for b in stream for n in b.input_ids[b.attention_mask > 0]] == [
        n for row in ids for n in row
    ]
    save(path, path.read_bytes().replace(b" 9001 9001 ", b" 9001 9002 ", 1))
    with pytest.raises(DataError, match=r"a\.parquet: .*checksum"):
        texts(path, threads=3)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_integer_that_a_float_would_round_is_refused(tmp_path, suffix):
    rows = [{"caption": "a", "id": n} for n in (None, 2**60, 2**53 + 1)]
    assert values(write(tmp_path / f"exact.{suffix}", rows[:2]), "id")[1] == 2**60
    assert values(write(tmp_path / f"no gaps.{suffix}", rows[1:]), "id") == [2**60, 2**53 + 1]
    with pytest.raises(DataError, match=r"(row 3|line [34]): .*9007199254740993; objects="):
        values(write(tmp_path / f"a.{suffix}", rows), "id")


def test_a_decimal_that_a_float_would_round_is_refused(tmp_path):
    path = parquet(
        tmp_path / "a.parquet", {"caption": ["a", "b"], "id": [None, Decimal(2**53 + 1)]}
    )
    with pytest.raises(DataError, match=r'row 2: column "id" .* objects='):
        values(path, "id")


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
    "id*-2<-50 /* it's large */ OR -id > -2": lambda row: row["id"] > 25 or row["id"] < 2,
    "CASE WHEN id > 9 THEN id * 2 ELSE 0 END - 1 IN (19, 21)": lambda row: row["id"] in (10, 11),
    "substr(caption, 2 * 3, id - id + 1) = '2'": lambda row: str(row["id"])[0] == "2",
    "CAST(REPLACE(caption, 'clip ', '') AS BIGINT) > 20": lambda row: row["id"] > 20,
    "$$2*3$$ = '2*3'": lambda row: True,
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
    assert texts(path, filter="day + INTERVAL '1 day' > '2024-01-03'") == ["clip 2"]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("scroe > 1", 'no column "scroe"; the columns are "id", "caption", "score"'),
        ('caption = "clip 1"', "single quotes"),
        ("score >", "filter 'score >'"),
        ("score + 1", "true or false"),
        ("score > avg(score)", "across rows"),
        ("id IN (SELECT 1)", "across rows"),
        ("id IN (VALUES (1))", "across rows"),
        ("true) AS verdict FROM self WHERE (true", "write an SQL condition"),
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


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ARITHMETIC = {
    "a + b": lambda a, b: a + b,
    "a - b - 1": lambda a, b: a - b - 1,
    "-a": lambda a, b: -a,
    "abs(a)": lambda a, b: abs(a),
    "a * 300 * 70000": lambda a, b: a * 300 * 70000,
    "1 + a // 4 * 2654435761": lambda a, b: 1 + a // 4 * 2654435761,
    "(b > 0) * a * -3": lambda a, b: (b > 0) * a * -3,
    "CAST(b % 2 = 0 AS TINYINT) * 100 * 100": lambda a, b: (b % 2 == 0) * 10000,
    "coalesce(a, b) + size.w + pair[2]": lambda a, b: a + a + b,
    "array_sum(pair)": lambda a, b: a + b,
    "pow(2, 70) + a": lambda a, b: 2**70 + a,
    "a - 4 * 1024 * 1024 * 1024": lambda a, b: a - 2**32,
}


@pytest.mark.parametrize("kind", INTEGERS)
def test_integers_of_any_width_never_wrap(tmp_path, kind):
    # A quarter of the least or greatest value fits in an int64, which `//` gives.
    ends = [int(np.iinfo(kind).min), 1, int(np.iinfo(kind).max)]
    pairs = [(a, b) for a in ends for b in ends]
    a, b = (pa.array(column, kind) for column in zip(*pairs, strict=True))
    columns = {"caption": ["x"] * 9, "a": a, "b": b, "size": pa.StructArray.from_arrays([a], ["w"])}
    columns["pair"] = pa.array(pairs, pa.list_(a.type))
    for number, compute in enumerate(ARITHMETIC.values()):
        columns[f"exact{number}"] = [str(compute(*pair)) for pair in pairs]
    path = parquet(tmp_path / "a.parquet", columns)
    for number, sql in enumerate(ARITHMETIC):
        assert len(texts(path, filter=f"CAST({sql} AS VARCHAR) = exact{number}")) == 9, sql


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_large_integers_are_filtered_exactly_or_refused(tmp_path, suffix):
    ids = {"even": 2**53, "odd": 2**53 + 1, "gap": None, "small": 3}
    path = write(tmp_path / f"a.{suffix}", [{"caption": c, "id": n} for c, n in ids.items()])
    assert texts(path, filter=f"id = {2**53 + 1}") == ["odd"]
    assert texts(path, filter=f"id IN (1, {2**53 + 1})") == ["odd"]
    assert texts(path, filter="id * id < 10") == ["small"]
    for sql in ("id * id * id < 30", "(id * id + 1) * id % 7 = 0", "pow(id, 3) < 30"):
        with pytest.raises(SettingsError, match="overflows"):
            texts(path, filter=sql)


EDGES = [edge + step for edge in (2**53, 2**63, 2**64 - 2) for step in (-1, 0, 1)]


@pytest.mark.parametrize("edge", EDGES)
def test_filters_agree_with_python_where_floats_and_int64_end(tmp_path, edge):
    path = parquet(tmp_path / "a.parquet", {"caption": ["x"] * 9, "id": pa.array(EDGES, "uint64")})
    conditions = {
        f"id = {edge}": lambda n: n == edge,
        f"id >= {edge}": lambda n: n >= edge,
        f"id IN (1, {edge})": lambda n: n == edge,
        f"id + id - 1 < {2 * edge}": lambda n: n <= edge,
        f"-id * 1000003 = {-edge * 1000003}": lambda n: n == edge,
        f"id % 7 = {edge % 7}": lambda n: n % 7 == edge % 7,
    }
    for sql, holds in conditions.items():
        wanted = [row for row, n in enumerate(EDGES) if holds(n)]
        assert row_ids(in_order(path, filter=sql)) == wanted, sql


@pytest.mark.parametrize(
    "sql",
    [
        "CAST(id AS TINYINT) + CAST(id AS TINYINT) > 0",
        "CAST(id AS UTINYINT) - CAST(101 AS UTINYINT) > 0",
        "CAST(id AS SMALLINT) * CAST(400 AS SMALLINT) > 0",
        "id < 2000000000 + 2000000000",
    ],
)
def test_overflow_in_a_narrow_type_is_refused(tmp_path, sql):
    with pytest.raises(SettingsError, match=r"overflows.*HUGEINT"):
        texts(write(tmp_path / "a.csv", clips(1, 100)), filter=sql)


@pytest.mark.parametrize(
    "sql",
    [
        "id IN (SELECT id FROM read_csv('{}'))",
        "id IN (FROM READ_CSV('{}'))",
        "EXISTS (SELECT 1 FROM \"read_parquet\"('{}'))",
        "caption = E'\\'' OR id IN (SELECT id FROM read_json('{}')) -- '",
    ],
)
def test_a_filter_reads_no_file(tmp_path, sql):
    path = write(tmp_path / "a.csv", clips(3))
    # If polars opened the file, the two would fail differently.
    for other in (path, tmp_path / "absent.csv"):
        with pytest.raises(SettingsError, match="reads no files"):
            texts(path, filter=sql.format(other))


def test_a_filter_may_spell_what_it_cannot_run(tmp_path):
    rows = [{"caption": text, "read_count": 1} for text in ("select read_csv(2 * 3)", "cat")]
    sql = "read_count = 1 AND caption = 'select read_csv(2 * 3)'"
    assert texts(write(tmp_path / "a.csv", rows), filter=sql) == [rows[0]["caption"]]


def test_long_filters_agree_with_python(tmp_path):
    path, generator = write(tmp_path / "a.csv", clips(200)), random.Random(0)
    spans = [(start, start + 3) for start in generator.sample(range(300), 40)]
    others = " AND ".join(f"id NOT BETWEEN {low} AND {high}" for low, high in spans)
    wanted = generator.sample(range(600), 150)
    sql = " OR ".join(f"id = {n}" for n in wanted) + f" OR id > 100 AND {others}"
    kept = {n for n in range(101, 200) if not any(low <= n <= high for low, high in spans)}
    assert row_ids(in_order(path, filter=sql)) == sorted({*kept, *wanted} & {*range(200)})
    listed = ", ".join(f"'clip {n}'" for n in range(150, 30_000))
    assert row_ids(in_order(path, filter=f"caption IN ({listed})")) == [*range(150, 200)]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        (" OR ".join(["id = 1"] * 251), "1,003 names, values and signs; the limit is 1,000"),
        ("id" + " + id" * 101 + " > 1", "101 of .* the limit is 100"),
        ("id" + " * id" * 101 + " > 1", "101 of .* the limit is 100"),
        ("1 IN (id" + ", id" * 500 + ")", "the limit is 1,000"),
        ("(" * 10_000 + "true" + ")" * 10_000, "the limit is 1,000"),
        ("(" * 400 + "true" + ")" * 400, "unable to parse"),
    ],
    ids=lambda text: text[:12],
)
def test_a_filter_beyond_the_limits_is_refused(tmp_path, sql, cause):
    with pytest.raises(SettingsError, match=cause) as refusal:
        texts(write(tmp_path / "a.csv", clips(3)), filter=sql)
    assert len(str(refusal.value)) < 500
