"""Locks between commands, which the system releases however a process ends."""

import fcntl
import os
from contextlib import ExitStack, suppress
from pathlib import Path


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
