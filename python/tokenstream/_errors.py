"""The package's exceptions. The native module raises these too."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tokenstream._messages import printable

_T = TypeVar("_T")

#: The numbers of the errors that mean a full disk, a used-up quota or too large a file.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Error(Exception):
    """The base of every error that tokenstream raises.

    Attributes:
        path: The source at which nothing was found, as it was written, less any credentials.
        option: The argument that would mend the error, such as `"encoding"`.
    """

    def __init__(self, *args: object, path: str | None = None, option: str | None = None) -> None:
        super().__init__(*args)
        self.path, self.option = path, option

    def __str__(self) -> str:
        return printable(super().__str__())


class SettingsError(Error, ValueError):
    """An argument is wrong, by itself or for this data."""


class DataError(Error, ValueError):
    """A file does not hold what it should. The message names the file, place and cause."""


class FileError(Error, OSError):
    """A source or the cache cannot be read or written."""


class TokenizerError(Error, ValueError):
    """A tokenizer cannot be loaded, does not fit the data, or fails on a text."""


class StateError(Error, ValueError):
    """A saved state does not belong to this stream."""


class DataChangedError(StateError):
    """A file differs from when the state was saved, or changed while it was being read."""


class WorkerError(Error, RuntimeError):
    """A reader thread or helper process failed unexpectedly."""


class MissingFileError(FileError, FileNotFoundError):
    """Nothing is at a path."""


class NoRowsError(DataError):
    """A source has no row left to stream."""


class DamagedIndexError(FileError):
    """An index was damaged and has been removed. Callers open the data again, which rebuilds it."""


def despite_damage(attempt: Callable[[], _T], files: int, reopen: Callable[[], None]) -> _T:
    """Return `attempt()`, reopening after each damaged index. Every one of `files` may have one."""
    for _ in range(files):
        try:
            return attempt()
        except DamagedIndexError:
            reopen()
    return attempt()


def check_version(subject: str, found: object, newest: int, error: type[Error]) -> None:
    """Raise `error` unless `found` is a version of a stored format from 1 to `newest`."""
    if type(found) is not int or not 1 <= found <= newest:
        raise error(f"{subject} is of version {found!r}; this release reads up to version {newest}")


@contextmanager
def writing(place: object, advice: str, option: str | None = None) -> Iterator[None]:
    """Report a full disk as a `FileError` that names `place`, as the system's error does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        cause = os.strerror(error.errno)
        raise FileError(f"cannot write {place}: {cause}; {advice}", option=option) from None
