"""List each setting's default and meaning, for `train --help` and the manual's tables."""

import ast
import dataclasses
import inspect
import json
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from trainer.config import schema


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    key: str
    is_fixed: bool
    default: str
    # The string that stands under the field, or under the one that it overrides.
    meaning: str
    declared_in: type


def entries(section: type, prefix: str = "") -> Iterator[Entry]:
    fixed, meanings = schema.fixed_keys(section), _meanings(section)
    for field in dataclasses.fields(section):
        if group := schema.groups(section).get(field.name):
            yield from entries(group, f"{prefix}{field.name}.")
            continue
        factory = field.default_factory
        yield Entry(
            key=prefix + field.name,
            is_fixed=field.name in fixed,
            default=_shown(field.default if factory is dataclasses.MISSING else factory()),
            meaning=meanings.get(field.name, ""),
            declared_in=next(c for c in section.mro() if field.name in inspect.get_annotations(c)),
        )


def _meanings(section: type) -> dict[str, str]:
    meanings = {}
    for base in filter(dataclasses.is_dataclass, reversed(section.mro())):
        source: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        for pair in pairwise(source.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    meanings[name] = " ".join(text.split())
    return meanings


def _shown(value: Any) -> str:
    if value is dataclasses.MISSING:
        return "required"
    if dataclasses.is_dataclass(value):  # A list's entry is shown by its first field.
        return _shown(getattr(value, dataclasses.fields(value)[0].name))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    return value if value and isinstance(value, str) else json.dumps(value).removesuffix(".0")
