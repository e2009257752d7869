"""The arguments that say how files are read."""

import codecs
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from tokenstream import _checks as check
from tokenstream._errors import SettingsError

FORMATS = ("csv", "tsv", "text", "jsonl", "parquet")
MAX_ROW_BYTES = 16 << 20

# The engine knows encodings by their names on the web. These are Python's where the two differ.
_WEB_NAMES = {
    "big5hkscs": "big5",
    "cp874": "windows-874",
    "cp932": "shift_jis",
    "cp949": "euc-kr",
    "cp950": "big5",
    "euc_jp": "euc-jp",
    "euc_kr": "euc-kr",
    "iso2022_jp": "iso-2022-jp",
    "iso8859-16": "iso-8859-16",
    "mac-cyrillic": "x-mac-cyrillic",
    "mac-roman": "macintosh",
    "utf-16-be": "utf-16be",
    "utf-16-le": "utf-16le",
    "utf-8-sig": "utf-8",
}


@dataclass(kw_only=True)
class ReadOptions:
    """How files are read. `None` means detect."""

    column: str = "caption"
    columns: Sequence[str] = ()
    objects: Sequence[str] = ()
    format: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    escape: str | None = None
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
        for name, sign in (("delimiter", self.delimiter), ("escape", self.escape)):
            if sign is not None and not _is_sign(check.text(name, sign)):
                wanted = "one ASCII character other than a quote or a line end"
                raise SettingsError(f"{name} must be {wanted}, not {sign!r}")
        if self.escape is not None and self.escape in (self.delimiter or ",;|\t"):
            raise SettingsError(f"escape must differ from the delimiter, not be {self.escape!r}")
        for name in ("quoting", "decimal_comma"):
            if getattr(self, name) is not None:
                setattr(self, name, check.flag(name, getattr(self, name)))
        if self.encoding is not None:
            check.text("encoding", self.encoding)
        self.max_row_bytes = check.integer("max_row_bytes", self.max_row_bytes)
        self.skip_bad_rows = check.flag("skip_bad_rows", self.skip_bad_rows)

    def for_engine(self) -> dict[str, Any]:
        """The options as the native module takes them."""
        return asdict(self) | {
            "delimiter": self.delimiter and ord(self.delimiter),
            "encoding": self.encoding and _web_name(self.encoding),
        }


def _web_name(encoding: str) -> str:
    for spelling in (encoding, encoding.replace("-", "").replace("_", "")):
        with suppress(LookupError, ValueError):
            name = codecs.lookup(spelling).name
            return _WEB_NAMES.get(name, name)
    return encoding


def _names(argument: str, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise SettingsError(f"{argument} must be a list of names, such as [{names!r}]")
    if not isinstance(names, Iterable):
        raise SettingsError(f"{argument} must be a list of names, not {names!r}")
    return sorted({check.text(f"each of {argument}", name) for name in names})


def _is_sign(text: str) -> bool:
    return len(text) == 1 and text.isascii() and text not in '"\r\n'
