"""Benchmarks tokenstream beside its peers, on Linux.

    pip install -e '.[bench]'
    python benchmarks/stream/run.py [SECTION ...]

Every run is a new process. A warm one first does the same job untimed, so that its allocator and
word caches have seen the work. Imports and loading a tokenizer are not timed; opening the data is.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import contenders as work
import numpy as np
from corpus import CLIPS_A_VIDEO, ROWS, SHORT_ROWS, Corpus
from race import Setup, fresh_and_warm, race, run, warmed

import tokenstream


def _against_polars(source: Path, strings: bool = True) -> dict[str, Setup]:
    ours, theirs = (partial(text, source, strings) for text in (work.our_text, work.polars_text))
    return {"tokenstream": ours, "polars": theirs}


def _indexing(source: Path) -> dict[str, Setup]:
    ours, theirs = partial(work.our_index, source), partial(work.polars_collect, source)
    return {"tokenstream": ours, "polars, caption column": theirs}


def text(corpus: Corpus) -> None:
    fresh_and_warm("Shuffled text, as Python strings", _against_polars(corpus.csv()))
    fresh_and_warm("Shuffled text, left in Arrow", _against_polars(corpus.csv(), strings=False))


def streaming(corpus: Corpus) -> None:
    ours, theirs = (partial(text, corpus.csv()) for text in (work.our_text, work.datasets_text))
    race("Shuffled text, streamed", {"tokenstream": ours, "datasets": theirs}, repeats=3)


def tokens(corpus: Corpus) -> None:
    files = corpus.csv(), corpus.tokenizer()
    run(partial(work.check_same_ids, *files))
    peers = {
        f"polars + gigatoken, by {size}": partial(work.gigatoken_tokens, *files, size)
        for size in (8192, ROWS)
    }
    ours = {"tokenstream": partial(work.our_tokens, *files)}
    fresh_and_warm("Shuffled, padded tokens", ours | peers, repeats=3)


def wide(corpus: Corpus) -> None:
    """Every interface, on inputs that the stream was not tuned on, beside polars."""
    csv, tokenizer = corpus.split("csv"), corpus.tokenizer()

    def as_text(source: Any, **options: Any) -> list[Setup]:
        return [partial(f, source, False, **options) for f in (work.our_text, work.polars_text)]

    def as_tokens(source: Path, **options: Any) -> list[Setup]:
        ours = partial(work.our_tokens, source, tokenizer, **options)
        return [ours, partial(work.gigatoken_tokens, source, tokenizer, 8192)]

    shapes = {
        **{format: corpus.split(format) for format in ("jsonl", "parquet", "csv.zst")},
        **{f"{n:,} files": corpus.split("csv", files=n) for n in (1, 4000)},
        **{f"{kind} captions": corpus.split("csv", captions=kind) for kind in ("short", "Chinese")},
    }
    cases = {
        **{f"text by {n}": as_text(csv, batch_size=n) for n in (1, 16, 256, 4096, 8192)},
        **{f"text, {name}": as_text(source) for name, source in shapes.items()},
        "text, filtered": as_text(csv, filter="aesthetic_score > 4.5"),
        "text, a mixture": as_text({csv: 1, corpus.split("parquet"): 1}),
        **{f"tokens by {n}": as_tokens(csv, batch_size=n) for n in (1, 16, 256, 4096, 8192)},
        **{f"tokens, {name}": as_tokens(shapes[name]) for name in shapes if "captions" in name},
        "tokens, a DataLoader": [partial(work.our_data_loader, csv, tokenizer), as_tokens(csv)[1]],
        **{f"index, {name}": [*_indexing(source).values()] for name, source in shapes.items()},
        "prepare": [partial(f, csv) for f in (work.our_shards, work.polars_shards)],
        "inspect": [partial(f, csv) for f in (work.our_report, work.polars_report)],
    }
    for title, (ours, theirs) in cases.items():
        setups: dict[str, Setup] = {"tokenstream": partial(warmed, ours)}
        race(f"{title}; warm process", setups | {"the peer": partial(warmed, theirs)}, repeats=3)


def zephon(corpus: Corpus) -> None:
    for format in ("jsonl", "parquet"):
        folder = corpus.split(format)
        ours, theirs = partial(work.our_text, folder), partial(work.zephon_batches, folder)
        race(f"Ten files of {format}: text", {"tokenstream": ours, "Zephon": theirs}, repeats=3)
    files = corpus.split("parquet"), corpus.tokenizer()
    ours = partial(work.our_tokens, *files, batches=work.ZEPHON_BATCHES)
    theirs = partial(work.zephon_batches, *files)
    race("The first batches of tokens", {"tokenstream": ours, "Zephon": theirs}, repeats=3)


def packing(corpus: Corpus) -> None:
    files = corpus.split("parquet") / "0.parquet", corpus.tokenizer()
    ours, theirs = partial(work.our_packing, *files), partial(work.trl_packing, *files)
    race("Tokenising and packing", {"tokenstream": ours, "datasets + TRL": theirs}, repeats=3)


def index(corpus: Corpus) -> None:
    race("Building the index", _indexing(corpus.csv()))


def parquet(corpus: Corpus) -> None:
    race("Parquet: shuffled text, as Python strings", _against_polars(corpus.parquet()), repeats=3)
    fresh_and_warm("Parquet: copying and indexing", _indexing(corpus.parquet()), repeats=3)


def cold(corpus: Corpus) -> None:
    setups = _against_polars(corpus.csv())
    setups["tokenstream, 100 batches"] = partial(work.our_text, corpus.csv(), batches=100)
    fresh_and_warm("Shuffled text from a cold page cache", setups, repeats=3, evict=corpus.folder)


def start(corpus: Corpus) -> None:
    print(f"Opening {SHORT_ROWS:,} rows and reading one batch")
    for position in (0, SHORT_ROWS - 1000):
        setup = partial(work.first_batch, corpus.short_rows(), position)
        evicted, warm = run(setup, corpus.folder).seconds, run(setup).seconds
        print(f"  at row {position:<12,} {warm:.3f} s; from a cold page cache {evicted:.3f} s")


def _peaks(setup: Callable[..., work.Job], corpus: Corpus, sizes: tuple[int, ...]) -> None:
    for gigabytes in sizes:
        outcome = run(partial(setup, corpus.copies(gigabytes), corpus.tokenizer()))
        peak = outcome.peak_anonymous_bytes / 1e6
        print(f"  {gigabytes:2} GB, {outcome.rows:,} rows: {peak:.0f} MB", flush=True)


def memory(corpus: Corpus) -> None:
    print("Peak RssAnon over indexing and one epoch of tokens")
    _peaks(work.our_tokens_with_pauses, corpus, (1, 10))


def prepare(corpus: Corpus) -> None:
    print("Peak RssAnon of the prepare command, shuffling and tokenising")
    _peaks(work.our_prepare, corpus, (1, 3))


def ranks(corpus: Corpus) -> None:
    outcome = run(partial(work.our_text, corpus.csv(), rank=3, world_size=8))
    share = outcome.bytes_requested / corpus.csv().stat().st_size
    print(f"One rank of 8 requests {share:.2%} of the file's bytes")


def _buffer_shuffle(size: int, random: np.random.Generator) -> np.ndarray:
    """The order that a streaming loader's shuffle buffer gives."""
    buffer, order = list(range(size)), []
    for row, slot in zip(range(size, ROWS), random.integers(size, size=ROWS - size), strict=True):
        order.append(buffer[slot])
        buffer[slot] = row
    return np.concatenate([order, random.permutation(buffer)])


def quality(corpus: Corpus) -> None:
    random = np.random.default_rng(0)
    orders = {
        "tokenstream": next(tokenstream.Stream(corpus.csv(), batch_size=ROWS)).row_ids,
        "a true permutation": random.permutation(ROWS),
        "a buffer of 50,000": _buffer_shuffle(50_000, random),
    }
    print("Shuffle quality: rows that repeat a video in their batch; correlation with file order")
    for name, order in orders.items():
        videos = order[: ROWS - ROWS % work.BATCH].reshape(-1, work.BATCH) // CLIPS_A_VIDEO
        repeated = (np.diff(np.sort(videos)) == 0).sum() / videos.size
        print(f"  {name:28} {repeated:6.2%}  {np.corrcoef(order, np.arange(ROWS))[0, 1]:+.3f}")


def main() -> None:
    speeds = (text, streaming, tokens, wide, zephon, packing, index, parquet, cold, start)
    by_name = {section.__name__: section for section in (*speeds, ranks, quality, memory, prepare)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(by_name)}; by default all")
    default = Path(tempfile.gettempdir(), "tokenstream-benchmark")
    parser.add_argument("--folder", type=Path, default=default, help="for 13 GB of generated files")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(by_name):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    os.environ["TOKENSTREAM_CACHE"] = str(arguments.folder / "cache")
    for name in arguments.sections or by_name:
        by_name[name](Corpus(arguments.folder))


if __name__ == "__main__":
    main()
