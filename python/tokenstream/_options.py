"""The arguments that say how files are read."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenstream import _checks as check
from tokenstream._errors import SettingsError

FORMATS = ("csv", "tsv", "text", "jsonl", "parquet")
MAX_ROW_BYTES = 16 << 20


@dataclass(kw_only=True)
class ReadOptions:
    """How files are read. `None` means detect."""

    column: str = "caption"
    columns: Sequence[str] = ()
    objects: Sequence[str] = ()
    format: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    decimal_comma: bool | None = None
    encoding: str | None = None
    max_row_bytes: int = MAX_ROW_BYTES
    skip_bad_rows: bool = False

    def __post_init__(self) -> None:
        check.text("column", self.column)
        self.columns = _names("columns", self.columns)
        self.objects = _names("objects", self.objects)
        for name in {self.column, *self.columns}.intersection(self.objects):
            raise SettingsError(f"{name!r} cannot be both in objects and among the columns")
        check.choice("format", self.format, (None, *FORMATS))
        if self.delimiter is not None and not _is_delimiter(
            check.text("delimiter", self.delimiter)
        ):
            raise SettingsError(f"delimiter must be one ASCII character, not {self.delimiter!r}")
        for name in ("quoting", "decimal_comma"):
            if getattr(self, name) is not None:
                setattr(self, name, check.flag(name, getattr(self, name)))
        if self.encoding is not None:
            check.text("encoding", self.encoding)
        self.max_row_bytes = check.integer("max_row_bytes", self.max_row_bytes)
        self.skip_bad_rows = check.flag("skip_bad_rows", self.skip_bad_rows)


def _names(argument: str, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise SettingsError(f"{argument} must be a list of names, such as [{names!r}]")
    if not isinstance(names, Iterable):
        raise SettingsError(f"{argument} must be a list of names, not {names!r}")
    return sorted({check.text(f"each of {argument}", name) for name in names})


def _is_delimiter(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in '"\r\n'
