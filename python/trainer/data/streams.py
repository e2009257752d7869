"""Streams, opened the same way for every recipe."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import torch

import tokenstream
from trainer.config.settings import LoaderSettings, Settings
from trainer.engine.world import World
from trainer.terminal import log, progress_if_slow

_STREAM_OPTIONS = (
    "filter",
    "skip_bad_rows",
    "cache_dir",
    "format",
    "delimiter",
    "quoting",
    "decimal_comma",
    "encoding",
    "max_row_bytes",
)


class ResumableStream(Protocol):
    """What the engine asks of a recipe's data. tokenstream's streams are such."""

    def __iter__(self) -> Any: ...
    def __next__(self) -> Any: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def open_stream(source: Any, loader: LoaderSettings, **options: Any) -> tokenstream.Stream:
    same_name = {name: getattr(loader, name) for name in _STREAM_OPTIONS}
    with progress_if_slow("indexing") as progress:
        return tokenstream.Stream(
            source,
            column=loader.caption_field,
            # Reading is always off the training thread, so "no workers" is one.
            threads=None if loader.num_workers is None else max(1, loader.num_workers),
            progress=progress,
            **{name: value for name, value in same_name.items() if value is not None},
            **options,
        )


def token_ids(batch: tokenstream.Batch) -> torch.Tensor:
    assert batch.input_ids is not None, "the stream has no tokenizer"
    return torch.from_numpy(batch.input_ids)


def training_stream(
    source: Any,
    loader: LoaderSettings,
    settings: Settings,
    world: World,
    micro_batch: int,
    **options: Any,
) -> tokenstream.Stream:
    """An endless stream whose every batch is this rank's rows for one whole step."""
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
        f"{rows * world.size} a step, on {world.size} × {world.device.type}."
    )
    return stream
