"""Errors from the layers below, which know nothing of settings, with what to do about them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import tokenstream
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.errors import UserError

# The folders that shipped configs expect, and the commands that make them.
_MADE_BY = {
    "data/digits": "digits",
    "data/shapes": "shapes",
    "data/tts-tiny": "tts-tiny",
    "data/qa-tiny": "qa-tiny",
    "data/pairs.parquet": "dpo",
    "data/pubmedqa": "pubmedqa",
}
_IS_ABSENT = re.compile("no such f|not a folder here|a model is given as", re.IGNORECASE)


@contextmanager
def advising(settings: Settings) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"Out of memory: {str(error).partition(' GPU ')[0]}\n`python -m trainer plan`, given "
            "the same settings, --gpus and --gpu-memory, lists the changes that make the run fit."
        ) from None
    except (UserError, tokenstream.Error) as error:
        values = schema.flatten(settings)
        if advice := _about_paths(str(error), values) or _about_reading(error, values):
            raise UserError(f"{error}\n{advice}") from None
        raise


def _about_paths(message: str, values: dict[str, Any]) -> str | None:
    if not _IS_ABSENT.search(message):
        return None
    for key, value in values.items():
        for path in value if isinstance(value, list | dict) else [value]:
            if isinstance(path, str) and re.match(f"{re.escape(path)}[: ]", message):
                maker = next((m for made, m in _MADE_BY.items() if path.startswith(made)), None)
                make = f"Make it with `python -m trainer data {maker}`, or set" if maker else "Set"
                return f"{make} {key} to where it is."
    return None


def _about_reading(error: Exception, values: dict[str, Any]) -> str | None:
    """tokenstream's messages name its own arguments."""
    column = next((key for key in values if key.endswith(".caption_field")), None)
    if not column or not isinstance(error, tokenstream.Error) or "; set " not in str(error):
        return None
    group = column.partition(".")[0]
    if "set column" in str(error):
        return f"Here those are the settings {column} and {group}.format."
    return f"Here that setting is in the group {group}: write {group}.NAME=VALUE."
