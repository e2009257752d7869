"""Cache the results of long scans, so that only one process runs each."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

import tokenstream
from trainer.config.settings import LoaderSettings
from trainer.data.tokenstream_private import cache_folder
from trainer.errors import UserError
from trainer.io.files import digest, read_json, write_json
from trainer.io.locks import lock_or_create

T = TypeVar("T")


def remembered(key: object, scan: Callable[[], T], cache_dir: str | None = None) -> T:
    """Return `scan()`, or its cached result for `key`. Both must be plain JSON values.

    Ranks that share a cache wait for the first of them. Without a usable cache, each one scans.
    """
    path = cache_folder(cache_dir) / "scans" / f"{digest(key)[:32]}.json"
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            lock_or_create(path.with_suffix(".lock"), held, wait=True)
        with suppress(UserError, KeyError):
            stored: T = read_json(path)["result"]
            return stored
        result = scan()
        with suppress(UserError, OSError):
            write_json(path, {"result": result})
        return result


def scanned(
    subject: str,
    stream: tokenstream.Stream,
    loader: LoaderSettings,
    scan: Callable[[tokenstream.Stream], T],
) -> T:
    """Return `scan(stream)`, cached until the rows or the loader's settings change."""
    key = [subject, rows_identity(stream), dataclasses.asdict(loader)]
    return remembered(key, lambda: scan(stream), loader.cache_dir)


def rows_identity(stream: tokenstream.Stream | tokenstream.CodeStream) -> list[object]:
    """Return JSON values that follow a stream's rows and their order, but not the files' names."""
    state = stream.state_dict()
    return [state["settings"], [fingerprints for _, *fingerprints in state["data"]]]
