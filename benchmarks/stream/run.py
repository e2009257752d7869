"""Benchmarks tokenstream beside its peers, on Linux.

    pip install -e '.[bench]'
    python benchmarks/stream/run.py [SECTION ...]

Every run is a new process. A warm one first does the same job untimed, so that its allocator and
word caches have seen the work. Imports and loading a tokenizer are not timed; opening the data is.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import contenders as work
import numpy as np
from corpus import CLIPS_A_VIDEO, ROWS, SHORT_ROWS, Corpus

import tokenstream

Setup: TypeAlias = Callable[[], work.Job]


@dataclass
class Run:
    rows: int
    seconds: float
    peak_anonymous_bytes: int
    bytes_requested: int


def _counter(file: str, name: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def _evict(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run_here(setup: Setup, evict: Path | None) -> Run:
    memory = [0]

    def watch_memory() -> None:
        while True:
            memory[0] = max(memory[0], _counter("status", "RssAnon") * 1024)
            time.sleep(0.05)

    threading.Thread(target=watch_memory, daemon=True).start()
    job = setup()
    if evict:
        _evict(evict)
    requested, start = _counter("io", "rchar"), time.perf_counter()
    rows = job()
    return Run(rows, time.perf_counter() - start, memory[0], _counter("io", "rchar") - requested)


def run(setup: Setup, evict: Path | None = None) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run_here, setup, evict).result()


def _warmed(setup: Setup) -> work.Job:
    job = setup()
    job()
    return job


def fresh_and_warm(title: str, setups: dict[str, Setup], **options: Any) -> None:
    race(f"{title}; fresh process", setups, **options)
    warm: dict[str, Setup] = {name: partial(_warmed, setup) for name, setup in setups.items()}
    race(f"{title}; warm process", warm, **options)


def race(title: str, setups: dict[str, Setup], repeats: int = 5, evict: Path | None = None) -> None:
    """Prints median speeds, and how many times faster the first is. The contenders take turns."""
    speeds: dict[str, list[float]] = {name: [] for name in setups}
    for _ in range(repeats):
        for name, setup in setups.items():
            outcome = run(setup, evict)
            speeds[name].append(outcome.rows / outcome.seconds)
    print(title)
    ours = statistics.median(next(iter(speeds.values())))
    for name, found in speeds.items():
        median, spread = statistics.median(found), f"{min(found):,.0f} to {max(found):,.0f}"
        print(f"  {name:28} {median:>10,.0f} rows/s  {ours / median:6.2f}x  ({spread})", flush=True)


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
    speeds = (text, streaming, tokens, index, parquet, cold, start)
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
