"""`tokenstream prepare`, and streams over what it writes."""

import datetime
import errno
import fcntl
import hashlib
import json
import shutil
import signal
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tokenstream import DataError, FileError, TokenizerError, _prepare
from tokenstream._manifest import Manifest

from .support import (
    WORDS,
    captions,
    clips,
    command,
    in_order,
    output_of,
    save,
    start_python,
    texts,
    word_tokenizer,
    write,
)


@pytest.fixture
def source(tmp_path):
    """Clips 0 to 99, of which 40 to 59 come twice."""
    write(tmp_path / "raw/a.csv", clips(60))
    write(tmp_path / "raw/b.parquet", clips(20, 40))
    write(tmp_path / "raw/c.jsonl.gz", clips(40, 60))
    return tmp_path / "raw"


def prepared(source, output, *options):
    outcome = command("prepare", source, "-o", output, *options)
    assert outcome.status == 0, outcome.err
    return output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_shards_are_filtered_unique_shuffled_even_and_read_by_other_tools(source, tmp_path):
    output = prepared(source, tmp_path / "out", "--filter", "score > 0", "--shards", "4")
    rows, expected = pq.read_table(output).to_pylist(), [r for r in clips(100) if r["score"]]
    assert sorted(rows, key=lambda row: row["id"]) == expected != rows
    assert pl.read_parquet(output / "*.parquet").to_dicts() == rows
    assert texts(output) == captions(rows)

    manifest = json.loads((output / "_manifest.json").read_text())
    assert manifest["dropped"] == {"empty": 0, "bad": 0, "filtered": 12, "duplicates": 18}
    assert [shard["rows"] for shard in manifest["shards"]] == [23, 23, 22, 22]
    for shard in manifest["shards"]:
        path = output / shard["name"]
        assert hashlib.sha256(path.read_bytes()).hexdigest() == shard["sha256"]
        assert pq.read_metadata(path).row_group(0).column(0).compression == "ZSTD"


def test_json_lines_without_shuffling_or_de_duplicating(source, tmp_path):
    options = ["--output-format", "jsonl", "--no-shuffle", "--no-dedup", "--keep", "SCORE"]
    (shard,) = prepared(source, tmp_path / "out", *options).glob("*.jsonl.zst")
    with zstandard.open(shard, "rt") as lines:
        rows = [json.loads(line) for line in lines]
    written = [*clips(60), *clips(60, 40)]
    assert rows == [{"caption": row["caption"], "score": row["score"]} for row in written]
    assert texts(shard.parent) == captions(written)


def test_the_seed_decides_every_byte(source, tmp_path):
    first, again, other = (
        contents(prepared(source, tmp_path / name, "--seed", seed))
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first == again
    assert all(first[name] != other[name] for name in first)


def test_a_shuffle_through_many_buckets_is_whole_and_even(tmp_path, monkeypatch):
    monkeypatch.setattr(_prepare, "BUCKET_BYTES", 10_000)
    monkeypatch.setattr(_prepare, "SHARD_BYTES", 40_000)
    for start in range(0, 6000, 2000):
        write(tmp_path / f"raw/{start}.csv", clips(2000, start))
    output = prepared(tmp_path / "raw", tmp_path / "out")
    ids = pq.read_table(output)["id"].to_numpy()
    assert len(list(output.glob("*.parquet"))) == 3
    assert sorted(ids) == list(range(6000))
    for other in (np.arange(6000), np.roll(ids, 1)):
        assert abs(np.corrcoef(ids, other)[0, 1]) < 4 / 6000**0.5


def test_rows_far_larger_than_their_file_are_still_shuffled_a_bucket_at_a_time(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(_prepare, "BUCKET_BYTES", 100_000)
    # Rows come out in pieces of a whole bucket, so a piece shows what was in memory at once.
    sizes, write_shards = [], _prepare.write_shards

    def measured(tables, *arguments):
        return write_shards((sizes.append(table.nbytes) or table for table in tables), *arguments)

    monkeypatch.setattr(_prepare, "write_shards", measured)
    rows = [row | {"licence": "text " * 400} for row in clips(1000)]
    rows[7]["licence"] *= 99
    output = prepared(write(tmp_path / "raw.parquet", rows), tmp_path / "out")
    found = pq.read_table(output).to_pylist()
    assert found != rows
    assert sorted(found, key=lambda row: row["id"]) == rows
    assert max(sizes) <= 200_000


def test_parquet_columns_keep_their_types_and_text_stays_text(tmp_path):
    columns = {
        "caption": ["007", "null"],
        "day": [datetime.date(2024, 1, 2), None],
        "small": pa.array([1, 2], pa.int8()),
        "size": [{"w": 1}, {"w": 2}],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    output = prepared(tmp_path / "a.parquet", tmp_path / "out", "--no-shuffle")
    assert pq.read_table(output) == pa.table(columns)


def test_json_lines_spell_what_json_lacks_even_inside_a_map(tmp_path):
    columns = {
        "caption": ["cat"],
        "frames": pa.array([[(1, b"hi")]], pa.map_(pa.int64(), pa.binary())),
        "scores": pa.array([[(1, float("nan"))]], pa.map_(pa.int64(), pa.float64())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    output = prepared(tmp_path / "a.parquet", tmp_path / "out", "--output-format", "jsonl")
    with zstandard.open(next(output.glob("*.zst")), "rt") as lines:
        row = json.load(lines)
    assert row == {"caption": "cat", "frames": [[1, "aGk="]], "scores": [[1, None]]}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--format", "jsonl"], "--output-format chooses"),
        (["--keep", "id,score"], "a --keep of its own"),
        (["--filter", "id > 1 && id < 9"], "write an SQL condition"),
        (["--filter", "id >"], "write an SQL condition"),
        (["--encoding", "utf9"], '"cp1252"'),
    ],
)
def test_a_likely_mistake_gets_advice(source, tmp_path, options, advice):
    outcome = command("prepare", source, "-o", tmp_path / "out", *options)
    assert outcome.status == 2
    assert advice in outcome.err


@pytest.mark.parametrize("format", ["parquet", "jsonl"])
def test_stored_ids_give_the_batches_that_tokenising_would(source, tmp_path, format):
    tokenizer = word_tokenizer(tmp_path / "t.json")
    options = ["--tokenizer", tokenizer, "--max-length", "1", "--output-format", format]
    output = prepared(source, tmp_path / "out", *options)
    (stored,) = in_order(output, column="input_ids", batch_size=100)
    assert stored.input_ids.tolist() == [[WORDS.index("clip")]] * 100
    # Past the stored length, or with a prefix, the text is tokenised again.
    for length, prefix in ((1, ""), (2, ""), (1, "7 ")):
        batch = next(in_order(output, tokenizer=tokenizer, max_length=length, prefix=prefix))
        words = [(prefix + text).split()[:length] for text in batch.text]
        assert batch.input_ids.tolist() == [[WORDS.index(word) for word in row] for row in words]

    reformatted = save(tmp_path / "same.json", json.dumps(json.loads(tokenizer.read_text())))
    assert in_order(output, tokenizer=reformatted).num_rows == 100
    with pytest.raises(TokenizerError, match="prepared with another tokenizer"):
        in_order(output, tokenizer=word_tokenizer(tmp_path / "other.json", WORDS[::-1]))


def test_a_rerun_after_a_kill_gives_the_same_shards(source, tmp_path):
    killed_after_one_shard = """
        import os, signal
        from tokenstream.cli import main
        os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
        main()
    """
    output = tmp_path / "work/out"
    run = start_python(killed_after_one_shard, "prepare", source, "-o", output, "--shards", "3")
    output_of(run, -signal.SIGKILL)
    assert list(output.parent.rglob("*.parquet"))
    assert not output.exists()

    expected = contents(prepared(source, tmp_path / "calm", "--shards", "3"))
    assert contents(prepared(source, output, "--shards", "3")) == expected
    assert list(output.parent.iterdir()) == [output]
    assert "already holds" in command("prepare", source, "-o", output, "--shards", "3").out


def test_nothing_is_ever_overwritten(source, tmp_path):
    output = prepared(source, tmp_path / "out")
    (tmp_path / "link").symlink_to(source)
    before = contents(source), contents(output)
    for arguments in (
        [source, "-o", source],
        [source, "-o", tmp_path],
        [source, "-o", tmp_path / "link"],
        [source, "-o", source / "inside"],
        [source / "a.csv", "-o", source / "a.csv"],
        [source / "a.csv", "-o", source / "b.parquet"],
        [source, "-o", output, "--seed", "1"],
        [source / "a.csv", "-o", output],
        [output, "-o", output],
    ):
        assert command("prepare", *arguments).status == 2, arguments
    assert (contents(source), contents(output)) == before


def test_a_rerun_notices_a_change_in_any_column(source, tmp_path):
    output = prepared(source, tmp_path / "out")
    write(source / "b.parquet", [row | {"id": -2} for row in clips(20, 40)])
    assert "choose a new folder" in command("prepare", source, "-o", output).err


def test_two_runs_cannot_share_an_output(source, tmp_path):
    (tmp_path / ".out.draft").mkdir()
    with (tmp_path / ".out.draft/.lock").open("w") as other_run:
        fcntl.flock(other_run, fcntl.LOCK_EX)
        assert "another process" in command("prepare", source, "-o", tmp_path / "out").err


def test_a_file_system_without_locks_can_hold_the_output(source, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert len(texts(prepared(source, tmp_path / "out"))) == 100


def test_damage_to_a_prepared_folder_is_named(source, tmp_path):
    output = prepared(source, tmp_path / "out", "--shards", "2")
    assert command("verify", output).out == "OK: 100 rows in 2 files.\n"
    shard, manifest = output / "shard-00001-of-00002.parquet", output / "_manifest.json"

    save(shard, shard.read_bytes().replace(b"parquet-cpp", b"parquet-cpq"))
    assert f"{shard}: the shard does not match" in command("verify", output).err
    save(shard, shard.read_bytes()[:-1])
    with pytest.raises(DataError, match=rf"{shard.name}: it has \d+ bytes"):
        texts(output)
    shutil.move(shard, tmp_path)
    with pytest.raises(FileError, match=rf"{shard.name}: .* missing"):
        texts(output)
    text = manifest.read_text()
    for changed, cause in (
        (text.replace('"rows": 50', '"rows": 51'), "checksum"),
        (text.replace('"version": 1', '"version": 2'), "version 2"),
        (text[:-9], "damaged"),
    ):
        save(manifest, changed)
        with pytest.raises(DataError, match=rf"_manifest\.json: .*{cause}"):
            texts(output)


def test_a_renamed_partition_is_another_source(tmp_path):
    folder = write(tmp_path / "raw/lang=de/a.csv", clips(3)).parent
    assert command("prepare", folder.parent, "-o", tmp_path / "out").status == 0
    folder.rename(folder.with_name("lang=fr"))
    assert "not made from these" in command("prepare", folder.parent, "-o", tmp_path / "out").err


DIFFERENT = {
    "codes": pa.array([[1, 2], [1, 3]]),
    "nesting": pa.array([[[1], [2]], [[1, 2]]]),
    "gap": pa.array([None, b""]),
    "image": pa.array([{"bytes": b"a"}, {"bytes": b"b"}]),
    "map": pa.array([[("a", 1)], [("a", 2)]], pa.map_(pa.string(), pa.int8())),
    "category": pa.array(["a", "b"]).dictionary_encode(),
    "decimal": pa.array([[Decimal(1)], [Decimal(2)]], pa.list_(pa.decimal256(50, 2))),
    "time": pa.array([1, 2], pa.timestamp("ms", "+01:30")),
    "uuid": pa.array([b"a" * 16, b"b" * 16], pa.uuid()),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_rows_that_share_only_their_caption_are_no_duplicates(tmp_path, name):
    for number, order in enumerate([[0, 1, 0], [1, 1]]):
        table = pa.table({"caption": ["a cat"] * len(order), name: DIFFERENT[name].take(order)})
        pq.write_table(table, tmp_path / f"{number}.parquet")
    source = tmp_path / "*.parquet"
    kept = pq.read_table(prepared(source, tmp_path / "all", "--no-shuffle"))
    assert kept[name].to_pylist() == DIFFERENT[name].to_pylist()
    first = pq.read_table(prepared(source, tmp_path / "one", "--dedup-by", "CAPTION"))
    assert first[name].to_pylist() == DIFFERENT[name].to_pylist()[:1]


def test_a_rerun_notices_a_changed_header(tmp_path):
    source = tmp_path / "a.csv"
    source.write_text("caption,title\na,b\n")
    prepared(source, tmp_path / "out", "--keep", "caption")
    source.write_text("title,caption\na,b\n")
    outcome = command("prepare", source, "-o", tmp_path / "out", "--keep", "caption")
    assert "was not made from these settings" in outcome.err


def test_shards_that_do_not_record_every_setting_stream_but_are_no_finished_run(tmp_path):
    source = write(tmp_path / "a.csv", clips(2))
    output = prepared(source, tmp_path / "out", "--no-shuffle")
    manifest = Manifest.find(output)
    del manifest.recipe["deduplicate_by"], manifest.recipe["headers"]
    (output / "_manifest.json").write_text(manifest.to_json())
    assert texts(output) == ["clip 0", "clip 1"]
    assert "choose a new folder" in command("prepare", source, "-o", output, "--no-shuffle").err
