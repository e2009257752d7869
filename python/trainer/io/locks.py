"""Keep commands apart with file locks, which the system releases however a process ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainer.errors import explaining_os_errors
from trainer.io.terminal import Notices

_NOTICES = Notices()
_RESERVED = ".reserved-up-to-"


def lock(path: Path, held: ExitStack, *, shared: bool = False, wait: bool = False) -> bool:
    """Lock an existing file until `held` closes. Return False if another command has it.

    On a file system without locks, every attempt succeeds.
    """
    import filelock  # Late, so that --help does not wait for it.

    # NFS needs a file open for reading to share its lock, and for writing to hold it alone.
    file = held.enter_context(path.open("rb" if shared else "r+b"))
    try:
        if shared:  # filelock's only shared locks write files, and a checkpoint may be read-only.
            fcntl.flock(file, fcntl.LOCK_SH if wait else fcntl.LOCK_SH | fcntl.LOCK_NB)
        elif not filelock.lock_descriptor(file.fileno(), blocking=wait):
            return False
    except BlockingIOError:
        return False
    except OSError as error:
        if not wait:
            _NOTICES.warn(
                f"{path.parent} cannot be locked ({error.strerror}): keep other runs out.", "locks"
            )
    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
        return True
    raise FileNotFoundError(path)  # Its last holder has removed it, and another has made it anew.


def lock_or_create(path: Path, held: ExitStack, *, wait: bool = False) -> bool:
    """Lock a file that is only a lock. Without system locks, filelock uses its existence."""
    import filelock

    try:
        held.enter_context(filelock.FileLock(path, blocking=wait))
    except filelock.Timeout:
        return False
    return True


def lock_new(path: Path, held: ExitStack) -> None:
    """Make an empty file and lock it, waiting for any holder. It is removed as `held` closes."""
    while True:
        path.touch()
        with suppress(FileNotFoundError):
            lock(path, held, wait=True)
            held.callback(path.unlink, missing_ok=True)
            return


def first_free_number(folder: Path) -> int:
    """Return one more than the highest number that names a file in the folder."""
    taken = [int(path.stem) for path in folder.glob("*.*") if path.stem.isdecimal()]
    return max(taken, default=-1) + 1


@contextmanager
def reserved_numbers(folder: Path, count: int) -> Iterator[int]:
    """Reserve `count` numbers for samples' names against other commands, and yield the first."""
    is_new = not folder.exists()
    try:
        with ExitStack() as held:
            yield _reserve(folder, count, held)
    finally:
        if is_new:
            with suppress(OSError):  # This removes the folder only if it is empty.
                folder.rmdir()


def _reserve(folder: Path, count: int, held: ExitStack) -> int:
    with explaining_os_errors(f"{folder} cannot be written"), ExitStack() as choosing:
        folder.mkdir(parents=True, exist_ok=True)
        lock_new(folder / ".choosing-numbers", choosing)
        # Read reservations before files, since one that ends meanwhile has left its files.
        first = max([*_ends_of_reservations(folder), first_free_number(folder)])
        lock_new(folder / f"{_RESERVED}{first + count}", held)
    return first


def _ends_of_reservations(folder: Path) -> Iterator[int]:
    for path in folder.glob(f"{_RESERVED}*"):
        with suppress(FileNotFoundError), ExitStack() as tried:
            if lock(path, tried):  # Its command was killed.
                path.unlink()
            else:
                yield int(path.name.removeprefix(_RESERVED))
