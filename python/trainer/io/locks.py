"""Locks between commands, which the system releases however a process ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer.errors import UserError

_RESERVED = ".reserved-up-to-"


def lock(path: Path, held: ExitStack, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock an existing file until `held` closes. Return False if another command has it.

    On a file system without locks, every attempt succeeds.
    """
    # NFS locks a file only as it was opened: to share if for reading, or else for writing.
    file = held.enter_context(path.open("rb" if shared else "r+b"))
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(file, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return True
    raise FileNotFoundError(path)  # Its last holder has removed it, and another has made it anew.


def lock_new(path: Path, held: ExitStack) -> None:
    """Make an empty file and lock it, waiting for any holder. It is removed as `held` closes."""
    while True:
        path.touch()
        with suppress(FileNotFoundError):
            lock(path, held, wait=True)
            held.callback(path.unlink, missing_ok=True)
            return


def first_free_number(folder: Path) -> int:
    """Return the number after those of the folder's files."""
    taken = [int(path.stem) for path in folder.glob("*.*") if path.stem.isdecimal()]
    return max(taken, default=-1) + 1


@contextmanager
def reserved_numbers(folder: Path, count: int) -> Iterator[int]:
    """Yield the first of `count` numbers that no file has, nor any other running command."""
    is_new = not folder.exists()
    try:
        with ExitStack() as held:
            yield _reserve(folder, count, held)
    finally:
        if is_new:
            with suppress(OSError):  # It goes only if the command wrote nothing.
                folder.rmdir()


def _reserve(folder: Path, count: int, held: ExitStack) -> int:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as choosing:
            lock_new(folder / ".choosing-numbers", choosing)
            # Reservations first: one that ends meanwhile has left its files.
            first = max([*_ends_of_reservations(folder), first_free_number(folder)])
            lock_new(folder / f"{_RESERVED}{first + count}", held)
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}.") from None
    return first


def _ends_of_reservations(folder: Path) -> Iterator[int]:
    for path in folder.glob(f"{_RESERVED}*"):
        with suppress(FileNotFoundError), ExitStack() as tried:
            if lock(path, tried):  # Its command was killed.
                path.unlink()
            else:
                yield int(path.name.removeprefix(_RESERVED))
