"""The numbers that name a folder's samples. No two commands get the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer.errors import UserError
from trainer.io.locks import lock, lock_new

_RESERVED = ".reserved-up-to-"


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
