"""Problems that the user can fix. The command prints them without a traceback."""


class UserError(Exception):
    """A mistake in the settings, the files or the machine; its message says what to do."""


class SettingError(UserError):
    """A problem with one setting. The loader adds the file and line that it came from."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key} {self.problem}"
