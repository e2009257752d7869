"""A checkpoint's JSON config as a typed dataclass."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from trainer.config import schema
from trainer.errors import SettingError, UserError
from trainer.io.files import read_json

T = TypeVar("T")


def read_config(kind: type[T], path: Path) -> T:
    return build_config(kind, read_json(path), path)


def build_config(kind: type[T], content: Mapping[str, Any], path: Path) -> T:
    """Build a dataclass from a file's content. Other keys belong to other programs."""
    described: Any = kind
    known = {field.name for field in dataclasses.fields(described)}
    try:
        return schema.build(kind, {k: v for k, v in content.items() if k in known})
    except SettingError as error:
        raise UserError(f"{path}: {error}") from None
