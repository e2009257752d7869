"""Columns in the names of folders, against pyarrow's reading of them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenstream import DataError

from .support import clips, command, in_order, texts, values, write


def objects(source, name):
    batches = in_order(source, objects=[name])
    return [value for batch in batches for value in batch.columns[name].tolist()]


@pytest.mark.parametrize(
    "keys",
    [
        ["de", "en"],
        ["a/b c", "é=%", "1+1", None],
        [-3, 12, None],
        ["007", "8"],
        ["+1", "2"],
        [1, 2**31],
        [1.5, 2.0],
    ],
    ids=str,
)
def test_values_are_pyarrows(tmp_path, keys):
    folder = tmp_path / "data"
    table = pa.table({"caption": [f"clip {n}" for n in range(len(keys))], "key": keys})
    pq.write_to_dataset(table, folder, partition_cols=["key"])
    wanted = pq.read_table(folder, partitioning="hive")
    found = dict(zip(texts(folder), objects(folder, "key"), strict=True))
    assert found == dict(zip(*wanted.to_pydict().values(), strict=True))


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz", "txt", "parquet"])
def test_every_format_has_them_as_columns_and_in_filters(tmp_path, suffix):
    folder = tmp_path / "data"
    for number, name in enumerate(["lang=de/year=2023", "lang=de/year=2024", "lang=en/year=2024"]):
        write(folder / name / f"part.{suffix}", clips(2, 2 * number))
    assert values(folder, "lang") == ["de"] * 4 + ["en"] * 2
    assert values(folder, "Year") == [2023] * 2 + [2024] * 4
    assert texts(folder, filter="lang = 'de' AND year > 2023") == ["clip 2", "clip 3"]
    assert texts(folder / "lang=de", filter="lang = 'de' AND year = 2023") == ["clip 0", "clip 1"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_files_own_column_wins(tmp_path, suffix):
    write(tmp_path / f"data/lang=de/a.{suffix}", [{"caption": "own", "Lang": "fr"}])
    write(tmp_path / f"data/lang=de/b.{suffix}", [{"caption": "folder's"}])
    assert values(tmp_path / "data", "lang") == ["fr", "de"]
    assert texts(tmp_path / "data", filter="lang = 'de'") == ["folder's"]
    with pytest.raises(DataError, match='no column "region"'):
        values(tmp_path / "data", "region")


def test_a_cached_filter_follows_the_folder_that_a_file_is_reached_through(tmp_path):
    write(tmp_path / "one/lang=de/a.csv", clips(1))
    for root in ("one", "two"):
        write(tmp_path / root / "lang=en/b.csv", clips(1, 1))
    (tmp_path / "two/lang=fr").symlink_to(tmp_path / "one/lang=de")
    assert texts(tmp_path / "one", filter="lang <> 'de'") == ["clip 1"]
    assert texts(tmp_path / "two", filter="lang <> 'de'") == ["clip 1", "clip 0"]


def test_a_state_does_not_depend_on_those_that_are_not_read(tmp_path):
    for number, name in enumerate("ab"):
        write(tmp_path / f"plain/{name}/{name}.parquet", clips(3, 3 * number))
        write(tmp_path / f"hive/key={name}/{name}.parquet", clips(3, 3 * number))
    plain, hive = (in_order(tmp_path / name) for name in ("plain", "hive"))
    assert plain.state_dict() == hive.state_dict()


def test_the_commands_see_them_but_not_a_folder_that_data_merely_lies_under(tmp_path):
    folder = tmp_path / "mode=a/data"
    write(folder / "year=2024/a.parquet", [{"caption": "a fox"}])
    schema = json.loads(command("inspect", folder, "--json").out)["schema"]
    assert schema == {"caption": "text", "year": "int"}

    def prepared(source, output):
        assert command("prepare", source, "--output", tmp_path / output).status == 0
        (shard,) = (tmp_path / output).glob("*.parquet")
        return pq.read_table(shard).to_pylist()

    assert prepared(folder, "all") == [{"caption": "a fox", "year": 2024}]
    assert prepared(folder / "year=2024", "one") == [{"caption": "a fox"}]
