"""Times jobs against each other, each in a process of its own."""

import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from contenders import Job

Setup: TypeAlias = Callable[[], Job]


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


def warmed(setup: Setup) -> Job:
    job = setup()
    job()
    return job


def fresh_and_warm(title: str, setups: dict[str, Setup], **options: Any) -> None:
    race(f"{title}; fresh process", setups, **options)
    warm: dict[str, Setup] = {name: partial(warmed, setup) for name, setup in setups.items()}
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
