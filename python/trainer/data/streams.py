"""Streams, opened the same way for every recipe."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tokenstream
from trainer.compute.world import World
from trainer.config.settings import LoaderSettings, Settings
from trainer.data.encoded_record import require_complete
from trainer.io.locations import is_url
from trainer.io.terminal import Notices, log, progress_if_slow

_STREAM_OPTIONS = (
    "filter",
    "skip_bad_rows",
    "cache_dir",
    "format",
    "delimiter",
    "quoting",
    "escape",
    "decimal_comma",
    "encoding",
    "max_row_bytes",
)
# A run opens the same source several times.
_NOTICES = Notices()


@contextmanager
def opening(source: Any) -> Iterator[Callable[[int, int], None]]:
    """Yield tokenstream's `progress`, and log its warnings, such as of files that it leaves out."""
    title = "downloading and indexing" if is_url(str(source)) else "indexing"
    with ExitStack() as bar, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        report, reached = bar.enter_context(progress_if_slow(title)), 0

        def progress(done: int, total: int) -> None:
            nonlocal report, reached
            if done < reached:  # Downloading, indexing and filtering each count from zero.
                bar.close()
                report = bar.enter_context(progress_if_slow(title))
            reached = done
            report(done, total)

        try:
            yield progress
        finally:
            for warning in caught:
                _NOTICES.warn(str(warning.message))


def reader_threads(num_workers: int | None) -> int | None:
    """Return tokenstream's `threads`. Reading is never on the training thread, so 0 means 1."""
    return None if num_workers is None else max(1, num_workers)


def open_stream(source: Any, loader: LoaderSettings, **options: Any) -> tokenstream.Stream:
    """Open a stream that gives this rank every row, unless `rank` and `world_size` are given."""
    options.setdefault("world_size", 1)
    require_complete(source, loader.cache_dir)
    same_name = {name: getattr(loader, name) for name in _STREAM_OPTIONS}
    with opening(source) as progress:
        return tokenstream.Stream(
            source,
            column=loader.caption_field,
            threads=reader_threads(loader.num_workers),
            progress=progress,
            **{name: value for name, value in same_name.items() if value is not None},
            **options,
        )


def training_stream(
    source: Any,
    loader: LoaderSettings,
    settings: Settings,
    world: World,
    micro_batch: int,
    **options: Any,
) -> tokenstream.Stream:
    """Open an endless stream whose every batch is this rank's rows for one whole step."""
    rows = micro_batch * settings.training.gradient_accumulation_steps
    stream = open_stream(
        source,
        loader,
        batch_size=rows,
        seed=settings.training.seed,
        epochs=None,
        rank=world.rank,
        world_size=world.size,
        **options,
    )
    skipped = ", ".join(f"{count:,} {cause}" for cause, count in stream.skipped.items() if count)
    log.info(
        f"Training on {stream.num_rows:,} rows{skipped and f' (skipped: {skipped})'}, "
        f"{rows * world.size} per step, on {world.size} × {world.device.type}."
    )
    return stream
