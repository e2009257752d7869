"""Problems that the user can fix. The command prints them without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike


class UserError(Exception):
    """A mistake in the settings, the files or the machine; its message says what to do.

    `path` is a file or folder that is not where a setting says. The command then names the setting.
    """

    def __init__(self, *message: object, path: str | PathLike[str] | None = None) -> None:
        super().__init__(*message)
        self.path = path


class GotWorse(UserError):
    """A run has stopped itself, since its scores got clearly worse."""


class SettingError(UserError):
    """A problem with one setting. The loader adds the file and line that it came from."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"


@contextmanager
def explaining_os_errors(problem: str) -> Iterator[None]:
    """Turn an OSError into a UserError that gives `problem` and then the system's reason."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{problem}: {error.strerror or error}.") from None
