"""Binary and nested columns, against what pyarrow reads from the same file."""

import json
import math
import random
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.stream.support import save, write
from tokenstream import DataError, SettingsError, Stream


def read(path, objects, **options):
    with Stream(path, batch_size=7, shuffle=False, objects=objects, **options) as stream:
        batches = list(stream)
    return {name: [value for b in batches for value in b.columns[name]] for name in objects}


def blob_table(rows=300):
    generator = random.Random(0)
    blobs = [generator.randbytes(generator.randrange(200)) * 3 for _ in range(rows // 2)]
    columns = {
        "caption": [f"clip {row}" for row in range(rows)],
        "mixed": [
            generator.choice([None, b"", *blobs[:8], blobs[row // 2]]) for row in range(rows)
        ],
        "gaps": [None if 40 < row < 200 else blobs[0] for row in range(rows)],
        "always": [generator.choice(blobs) for _ in range(rows)],
    }
    required = pa.field("always", pa.large_binary(), nullable=False)
    fields = [("caption", pa.string()), ("mixed", pa.binary()), ("gaps", pa.binary()), required]
    return pa.table(columns, schema=pa.schema(fields))


BLOBS = ["always", "gaps", "mixed"]
SMALL_PAGES = {"write_batch_size": 16, "data_page_size": 64, "dictionary_pagesize_limit": 4000}
LAYOUTS = {
    "default": {},
    "plain": {"use_dictionary": False},
    "dictionary, then plain": {**SMALL_PAGES, "row_group_size": 130},
    "version 2 pages": {**SMALL_PAGES, "data_page_version": "2.0", "write_page_checksum": True},
    "format 1.0": {"version": "1.0"},
    "delta": {"use_dictionary": False, "column_encoding": {"mixed": "DELTA_BYTE_ARRAY"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4"])
def test_binary_cells_come_back(tmp_path, layout, compression):
    table, path = blob_table(), tmp_path / "blobs.parquet"
    pq.write_table(table, path, compression=compression, **LAYOUTS[layout])
    assert read(path, BLOBS) == table.select(BLOBS).to_pydict()


def test_skipped_rows_leave_the_others_their_own_cells(tmp_path):
    rows = [{"caption": text, "blob": text.encode() * 50} for text in ["a", "", "long" * 9, "b"]]
    path = write(tmp_path / "blobs.parquet", rows)
    with pytest.raises(DataError, match="row 3: the row is longer than max_row_bytes"):
        read(path, ["blob"], max_row_bytes=500)
    found = read(path, ["blob"], max_row_bytes=500, skip_bad_rows=True)
    assert found == {"blob": [b"a" * 50, b"b" * 50]}


def test_damage_is_an_error_or_at_worst_other_bytes(tmp_path):
    path, generator, refused = tmp_path / "blobs.parquet", random.Random(1), 0
    pq.write_table(blob_table(40), path, **SMALL_PAGES)
    whole = path.read_bytes()
    for trial in range(150):
        damaged = bytearray(whole)
        at = generator.randrange(len(whole) - 20)
        damaged[at : at + 20] = generator.randbytes(20)
        try:
            read(save(tmp_path / f"{trial}.parquet", damaged), BLOBS)
        except DataError as error:
            assert f"{trial}.parquet" in str(error)
            refused += 1
    assert refused > 10


def test_a_page_is_checked_against_its_checksum(tmp_path):
    path, table = tmp_path / "blobs.parquet", pa.table({"caption": ["a"], "blob": [b"12345678"]})
    pq.write_table(table, path, compression="none", write_page_checksum=True)
    save(path, path.read_bytes().replace(b"12345678", b"12345679"))
    with pytest.raises(DataError, match="checksum"):
        read(path, ["blob"])


PNG = b"\x89PNG\r\n\x1a\n\xff\x00"
MOMENTS = [datetime(2020, 1, 2, 3, 4, 5, 6000), datetime(1901, 12, 31, 23, 59, 59, 999000)]
TYPED = {
    "image": pa.array([{"bytes": PNG, "path": "a.png"}, {"bytes": b"<svg/>", "path": None}]),
    "frames": pa.array([[PNG, None, b"", PNG[::-1]], []]),
    "digests": pa.array([[b"\xff\x00"], [b"ab"]], pa.large_list(pa.binary(2))),
    **{unit: pa.array(MOMENTS, pa.timestamp(unit)) for unit in ("ms", "us", "ns")},
    "zoned": pa.array(MOMENTS, pa.timestamp("us", "Asia/Tokyo")),
    "day": pa.array([date(1, 1, 1), date(9999, 12, 31)]),
    "clock": pa.array([moment.time() for moment in MOMENTS], pa.time32("ms")),
    "finer clock": pa.array([moment.time() for moment in MOMENTS], pa.time64("ns")),
    "map": pa.array([[(1, PNG), (1, None)], []], pa.map_(pa.int8(), pa.binary())),
    "events": pa.array([[{"at": MOMENTS[0], "bytes": [1, 2], "n": 2**63 - 1}], [None]]),
    "id": pa.array([2**53 + 1, -(2**63)]),
    "hash": pa.array([2**64 - 1, 1], pa.uint64()),
    "hashes": pa.array([[2**64 - 1, None], [0]], pa.list_(pa.uint64())),
    "long decimal": pa.array([Decimal("-1234567890.123456789"), Decimal(10**28)]),
    "whole decimal": pa.array([Decimal(2**53 + 1), Decimal(7)]),
    "wide decimal": pa.array([Decimal("0.1"), Decimal(10**50)], pa.decimal256(60, 1)),
}


def test_every_parquet_type_comes_back_as_pyarrow_gives_it(tmp_path):
    columns = {name: pa.concat_arrays([pa.nulls(1, a.type), a]) for name, a in TYPED.items()}
    table = pa.table({"caption": ["a", "b", "c"], **columns})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet", list(TYPED)) == table.select(list(TYPED)).to_pydict()


def test_short_decimals_are_floats_and_nanoseconds_are_kept(tmp_path):
    columns = {
        "caption": ["a"],
        "score": pa.array([Decimal("0.1")], pa.decimal128(38, 18)),
        "at": pa.array([1_000_000_001], pa.timestamp("ns")),
        "never": pa.array([2**62], pa.timestamp("ms")),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    moment = np.datetime64("1970-01-01T00:00:01.000000001")
    assert read(path, ["score", "at"]) == {"score": [0.1], "at": [moment]}
    with pytest.raises(DataError, match=r"a\.parquet, row 1: column 'never' cannot be read"):
        read(path, ["never"])


@pytest.mark.parametrize(
    ("compression", "fingerprint"), [("snappy", "15423fe8de49e712"), ("lz4", "f3334715fc0278f7")]
)
def test_objects_keep_the_fingerprint_in_released_states(tmp_path, compression, fingerprint):
    columns = {
        "caption": ["a", "", "c"],
        "latents": [PNG, b"", None],
        "chat": [[{"role": "user", "picture": None}], [], None],
        "score": [Decimal("4.1"), None, Decimal(-3)],
        "size": [[1, 2], None, []],
        "seed": pa.array([1, 2, 2**63 - 1], pa.uint64()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", compression=compression)
    stream = Stream(tmp_path / "a.parquet", batch_size=1, objects=list(columns)[1:])
    assert stream.state_dict()["data"][0][:2] == ["a.parquet", fingerprint]


NESTED = [
    {"caption": "a", "chat": [{"role": "user", "text": 'é "x"\n'}], "grid": [[0.1, -math.inf]]},
    {"caption": "b", "chat": None, "grid": [[], None, [1e-30, None]]},
    {"caption": "c", "chat": [None, {"role": None, "text": "[1]"}], "grid": []},
]


@pytest.mark.parametrize("name", ["nested.parquet", "nested.jsonl"])
def test_nested_values_come_back_and_absent_columns_are_none(tmp_path, name):
    found = read(write(tmp_path / name, NESTED), ["chat", "grid", "absent"])
    assert found == {key: [row.get(key) for row in NESTED] for key in found}


def test_a_csv_cell_stays_text(tmp_path):
    path = save(tmp_path / "a.csv", "caption,note,id\na,[1],1\nb,007,2\n")
    assert read(path, ["note"], columns=["id"]) == {"note": ["[1]", "007"]}
    with pytest.raises(SettingsError, match="cannot be both"):
        read(path, ["id"], columns=["id"])


@pytest.mark.parametrize(("indent", "line"), [(None, 3), (1, 29)])
def test_a_json_array_reads_as_its_records(tmp_path, indent, line):
    text = json.dumps(NESTED, indent=indent)
    path = save(tmp_path / "array.json", "\ufeff" + text.replace("\n", "\r\n"))
    assert read(path, ["chat"]) == {"chat": [row["chat"] for row in NESTED]}
    assert Stream(path, batch_size=1).locate(2).endswith(f"line {line}")
    assert indent is None or '"caption": "c"' in text.splitlines()[line]
    with pytest.raises(DataError, match="never closed"):
        read(save(tmp_path / "cut.json", text[:-1]), ["chat"])
