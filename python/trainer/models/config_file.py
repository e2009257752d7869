"""A checkpoint's JSON config as a typed dataclass."""

import dataclasses
from pathlib import Path
from typing import Any, TypeVar

from trainer.config import schema
from trainer.errors import SettingError, UserError
from trainer.io.files import read_json

T = TypeVar("T")


def read_config(kind: type[T], path: Path) -> T:
    """Fields that `kind` lacks belong to other programs, and are passed over."""
    described: Any = kind
    known = {field.name for field in dataclasses.fields(described)}
    try:
        return schema.build(kind, {k: v for k, v in read_json(path).items() if k in known})
    except SettingError as error:
        raise UserError(f"{path}: {error}") from None
