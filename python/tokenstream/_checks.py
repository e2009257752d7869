"""Checks of arguments, each raising a `SettingsError` that names the argument."""

import codecs
import operator
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from tokenstream._errors import SettingsError
from tokenstream._processes import rank_and_world_size

PathLike: TypeAlias = str | os.PathLike[str]
#: Called with the bytes done and the total while an index is being built.
Progress: TypeAlias = Callable[[int, int], object]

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


def integer(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """Check an integer's range, and return it as a plain `int` even if it was numpy's."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SettingsError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise SettingsError(f"{name} must be {bound}, not {number}")
    return number


def optional_integer(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else integer(name, value, least)


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (True, False)))


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SettingsError(f"{name} must be a string, not {value!r}")
    return value


def choice(name: str, value: Any, allowed: Collection[Any]) -> Any:
    if value not in allowed:
        listed = ", ".join(repr(one) for one in allowed if one is not None)
        raise SettingsError(f"{name} must be one of {listed}, not {value!r}")
    return value


def progress(value: Any) -> Progress:
    """Check a progress callback now, since it is called only when indexing is slow."""
    if value and not callable(value):
        raise SettingsError(f"progress must be a function of (done, total), not {value!r}")
    return value or (lambda done, total: None)


def order(shuffle: Any, seed: Any) -> dict[str, Any]:
    return {
        "shuffle": flag("shuffle", shuffle),
        "seed": integer("seed", seed, -(2**63), 2**64 - 1) % 2**64,
    }


def schedule(
    batch_size: Any, rank: Any, world_size: Any, epochs: Any, drop_last: Any
) -> dict[str, Any]:
    rank, world_size = rank_and_world_size(
        optional_integer("rank", rank, 0), optional_integer("world_size", world_size)
    )
    if rank >= world_size:
        raise SettingsError(
            f"rank must be at most {world_size - 1}, not {rank}; "
            "set world_size to the number of ranks"
        )
    try:
        epochs = optional_integer("epochs", epochs)
    except SettingsError as error:
        raise SettingsError(f"{error}; epochs=None never ends") from None
    return {
        "batch_size": integer("batch_size", batch_size),
        "rank": rank,
        "world_size": world_size,
        "epochs": epochs,
        "drop_last": flag("drop_last", drop_last),
    }


@dataclass(kw_only=True)
class ReadOptions:
    """The options that say how files are read. An option that is `None` is detected."""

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
        text("column", self.column)
        self.columns = _names("columns", self.columns)
        self.objects = _names("objects", self.objects)
        for name in {self.column, *self.columns}.intersection(self.objects):
            raise SettingsError(f"{name!r} cannot be both in objects and among the columns")
        choice("format", self.format, (None, *FORMATS))
        for name, sign in (("delimiter", self.delimiter), ("escape", self.escape)):
            if sign is not None and not _is_sign(text(name, sign)):
                wanted = "one ASCII character other than a quote or a line end"
                raise SettingsError(f"{name} must be {wanted}, not {sign!r}")
        if self.escape is not None and self.escape in (self.delimiter or ",;|\t"):
            raise SettingsError(f"escape must differ from the delimiter, not be {self.escape!r}")
        for name in ("quoting", "decimal_comma"):
            if getattr(self, name) is not None:
                setattr(self, name, flag(name, getattr(self, name)))
        if self.encoding is not None:
            text("encoding", self.encoding)
        self.max_row_bytes = integer("max_row_bytes", self.max_row_bytes)
        self.skip_bad_rows = flag("skip_bad_rows", self.skip_bad_rows)

    def for_engine(self) -> dict[str, Any]:
        """Return the options as the native module takes them."""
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
    return sorted({text(f"each of {argument}", name) for name in names})


def _is_sign(sign: str) -> bool:
    return len(sign) == 1 and sign.isascii() and sign not in '"\r\n'
