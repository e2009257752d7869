"""Other projects' test files and prompt sets, against Python's and pyarrow's readers.

They are not ours to ship. Set `TOKENSTREAM_TEST_FILES` to a folder with any of
apache/parquet-testing's `data`, max-mapper/csv-spectrum's `csvs`, and real prompt lists.
"""

import csv
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tokenstream import DataError

from .support import texts

FOLDER = os.environ.get("TOKENSTREAM_TEST_FILES")


def each(pattern):
    found = sorted(Path(FOLDER).rglob(pattern)) if FOLDER else []
    return pytest.mark.parametrize("path", found, ids=lambda path: path.name)


def assert_column(path, name, cells):
    if expected := [cell for cell in cells if cell and cell.strip()]:
        assert texts(path, column=name) == expected
    else:
        with pytest.raises(DataError, match="no rows"):
            texts(path, column=name)


@each("*.[ct]sv")
def test_every_column_of_a_table(path):
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file, **dialect)
    for name, cells in zip(header, zip(*rows, strict=True), strict=True):
        assert_column(path, name, cells)


@each("*.txt")
def test_every_line_of_a_text_file(path):
    assert_column(path, "caption", path.read_text(encoding="utf-8").split("\n"))


@each("*.parquet")
def test_every_text_column_of_a_parquet_file(path):
    table = pq.read_table(path)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.type in ("string", "binary"):
            assert_column(path, name, column.cast("string").to_pylist())
        elif "list<item: string>" in str(column.type):
            with pytest.raises(DataError, match="not text, numbers or integer lists"):
                texts(path, column=name)
