"""Binary and nested columns, against what pyarrow reads from the same file."""

import json
import math
import random
import subprocess
import sys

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
    with pytest.raises(DataError, match="does not match its checksum"):
        read(path, ["blob"])


@pytest.mark.skipif(sys.platform != "linux", reason="limits the data segment")
def test_a_page_need_not_fit_in_memory(tmp_path):
    blobs = [bytes([row]) * 2**20 for row in range(200)]
    pq.write_table(pa.table({"caption": ["a"] * 200, "blob": blobs}), tmp_path / "page.parquet")
    script = """
import pathlib, resource, sys, numpy, tokenstream
used = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + (100 << 20),) * 2)
stream = tokenstream.Stream(sys.argv[1], batch_size=1, objects=["blob"], threads=1, prefetch=2)
assert all(b.columns["blob"][0] == bytes(b.row_ids.tolist()) * 2**20 for b in stream)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "page.parquet"], check=True)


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
