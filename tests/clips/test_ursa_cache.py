"""URSA's own training cache, and its handling of captions."""

import json
import os
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenstream
from tests.clips.support import GOLDEN
from tokenstream._cache import prune
from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.models.ursa.grids import read_grids
from trainer.recipes.ursa.denoise.captions import Caption, draw_prompts
from trainer.recipes.ursa.ursa_cache import with_caches_as_parquet

RECORDS = json.loads((GOLDEN / "cache.json").read_text(encoding="utf-8"))
STORED = ("caption", "codes", "shape", "text", "flow")


@pytest.fixture
def cache(tmp_path):
    return shutil.copytree(GOLDEN / "cache", tmp_path / "cache")


def copy_of(cache):
    return with_caches_as_parquet(str(cache), str(cache.parent / "copies"))


def replace(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def test_the_records_are_those_that_upstream_reads(cache):
    wanted = [{name: record[name] for name in STORED} for record in RECORDS]
    assert pq.read_table(copy_of(cache)).to_pylist() == wanted


def test_a_stream_over_the_copy_gives_grids_and_resumes_on_a_new_copy(cache):
    options = {"batch_size": 2, "shuffle": False, "columns": ["codes", "shape", "text", "flow"]}
    with tokenstream.Stream(copy_of(cache), **options) as stream:
        next(stream)
        state = stream.state_dict()
    moved = shutil.copytree(cache, cache.with_name("moved"))
    assert copy_of(moved) != copy_of(cache)
    with tokenstream.Stream(copy_of(moved), **options) as stream:
        stream.load_state_dict(state)
        grids = read_grids(stream, next(stream), slice(0, 2), 64000)
    assert grids.flatten(1).tolist() == [record["codes"] for record in RECORDS[2:4]]


def test_the_copy_is_made_once_and_anew_after_a_change(cache):
    with ThreadPoolExecutor(4) as ranks:
        assert len(set(ranks.map(copy_of, [cache] * 4))) == 1
    made = {path: path.stat().st_ino for path in cache.parent.rglob("*.parquet")}
    copy_of(cache)
    assert len(made) == 2 and made == {path: path.stat().st_ino for path in made}
    before = (cache / "00000.data").stat()
    replace(cache / "00000.data", b"red kite", b"tan kite")
    os.utime(cache / "00000.data", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "tan kite" in pq.read_table(copy_of(cache))["caption"][0].as_py()


def test_the_copy_is_private_and_is_made_anew_if_it_is_damaged(cache):
    copy = Path(copy_of(cache))
    assert copy.stat().st_mode & 0o077 == 0
    (copy / "000001.parquet").write_bytes(b"")
    assert len(pq.read_table(copy_of(cache))) == len(RECORDS)


def test_pruning_removes_the_copy_once_its_source_has_gone(cache):
    copy = Path(copy_of(cache))
    prune(cache.parent / "copies", {"outdated"})
    assert len(pq.read_table(copy)) == len(RECORDS)
    (cache / "00000.data").unlink()
    prune(cache.parent / "copies", {"outdated"})
    assert not copy.exists()


def test_only_the_caches_of_a_list_or_mixture_are_replaced(cache):
    copies, others = str(cache.parent / "copies"), ["more/*.parquet", str(cache.parent)]
    assert with_caches_as_parquet([str(cache), *others], copies) == [copy_of(cache), *others]
    mixture = with_caches_as_parquet({"a.parquet": 1, str(cache): 3}, copies)
    assert mixture == {"a.parquet": 1, copy_of(cache): 3}


def test_a_cache_per_rank_and_one_without_motion_scores(tmp_path):
    for rank in ("000", "001"):
        shutil.copytree(GOLDEN / "cache", tmp_path / "cache" / rank)
    replace(tmp_path / "cache/001/METADATA", b'"flow"', b'"other"')
    (tmp_path / "cache/METADATA").write_text('{"batch_size": [4, 4]}')
    flows = pq.read_table(copy_of(tmp_path / "cache"))["flow"].to_pylist()
    assert flows == [record["flow"] for record in RECORDS] + [None] * 5


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("METADATA", b'"codes"', b'"moments"', "continuous latents"),
        ("METADATA", b'"codes"', b'"other"', "codes is None, not BYTES"),
        ("METADATA", b"FLOAT32", b"INT64", "flow is INT64"),
        ("METADATA", b'"version": 1', b'"version": 2', "of version 1"),
        ("00001.index", b"208 315\n", b"", "list 4 records, and METADATA says 5"),
        ("00001.index", b"315", b"316", "00001.index, line 2: the record ends at byte 524"),
        ("00000.index", b"258 240", b"258", "line 2: expected an offset"),
        ("00000.index", b"0 258", b"0 257", "00000.index, line 1: Error parsing"),
        ("00000.data", b"red kite", b"re\xff kite", "line 1: 'utf-8' codec"),
    ],
)
def test_a_damaged_cache_is_refused(cache, name, old, new, message):
    replace(cache / name, old, new)
    with pytest.raises(UserError, match=re.escape(message)):
        copy_of(cache)


def test_short_captions_and_motion_prefixes_are_upstreams():
    captions = [Caption(r["caption"], r["text"], np.float32(r["flow"])) for r in RECORDS]
    prompts = draw_prompts(captions, Draws(0, 0, range(5)), short=1, motion=1, dropout=0)
    assert prompts == [record["motion_prefix"] + record["short_caption"] for record in RECORDS]


def test_the_choices_are_independent_and_the_same_on_any_rank():
    def prompts(samples, step=3):
        captions = [Caption("long", "short", 9.0)] * len(samples)
        return draw_prompts(captions, Draws(1, step, samples), short=0.5, motion=0.6, dropout=0.1)

    drawn = prompts(range(5000))
    shares = {prompt: count / 5000 for prompt, count in Counter(drawn).items()}
    plain, scored = (
        dict.fromkeys(("long", "short"), 0.18),
        ("motion=9.0, long", "motion=9.0, short"),
    )
    assert shares == pytest.approx({"": 0.1, **plain, **dict.fromkeys(scored, 0.27)}, abs=0.02)
    assert prompts(range(40, 60)) == drawn[40:60] != prompts(range(40, 60), step=4)
    # The draw that stored runs emptied their prompts by.
    emptied = Draws(1, 3, range(5000)).chance("prompt dropout", 0.1, 1)[:, 0]
    assert [not prompt for prompt in drawn] == emptied.tolist()
