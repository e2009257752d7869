"""Guards that keep a failed preview from ending a training run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from trainer.errors import UserError
from trainer.io.terminal import log


def can_preview(sample_every: int | None, find_decoder: Callable[[], object]) -> bool:
    """Return whether to make previews. Raise if they were asked for and have no decoder."""
    if sample_every == 0:
        return False
    try:
        find_decoder()
    except UserError as error:
        if sample_every:
            raise UserError(f"experiment.sample_every needs a decoder: {error}") from None
        log.warning(f"There will be no sample pictures: {error}")
        return False
    return True


@contextmanager
def forgiving(stem: Path) -> Iterator[None]:
    """Turn a preview's failure into a warning."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError) as error:
        log.warning(f"No sample picture for {stem.name}: {error}", exc_info=error)
