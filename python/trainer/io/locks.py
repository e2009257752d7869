"""Locks between processes, which the system releases however a process ends."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.terminal import log


@contextmanager
def locked(path: Path, *, wait: bool) -> Iterator[None]:
    """Without `wait`, a lock that another process holds raises BlockingIOError."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError as error:  # Some cluster file systems have no locks.
            log.debug(f"{path} cannot be locked: {error.strerror}.")
        yield
