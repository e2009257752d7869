"""Settings as frozen dataclasses, built from plain data with every key and value checked.

A field's annotation is its whole specification: `Annotated[int, Rule(...), Mark.FIXED]`.
"""

import dataclasses
import difflib
import enum
import functools
import glob
import math
import operator
import os
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import (
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from tokenstream import redact
from trainer.errors import SettingError
from trainer.io.locations import is_url

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Rule:
    holds: Callable[[Any], bool]
    wording: str


def up_to(most: int, least: int = 1) -> Rule:
    return Rule(lambda value: least <= value <= most, f"at least {least} and at most {most:,}")


class Mark(enum.Enum):
    FIXED = "A run cannot be resumed with another value."
    PATH = "Local paths are made absolute, so that a run can be opened from anywhere."
    NAME = "An argument may refer to other settings, as for a path. Other text stays as typed."


Count = Annotated[int, Rule(lambda value: value >= 1, "at least 1")]
Whole = Annotated[int, Rule(lambda value: value >= 0, "at least 0")]
Positive = Annotated[float, Rule(lambda value: value > 0, "above 0")]
NonNegative = Annotated[float, Rule(lambda value: value >= 0, "at least 0")]
Fraction = Annotated[float, Rule(lambda value: 0 <= value <= 1, "from 0 to 1")]
Decay = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]
Text = Annotated[str, Rule(lambda value: bool(value.strip()), "text that is not empty")]
Name = Annotated[Text, Mark.NAME]
Location = Annotated[Text, Mark.PATH]
Files = Annotated[Text | list[Text], Mark.PATH]
DataSource = Annotated[Text | list[Text] | dict[Text, Positive], Mark.PATH]
Fixed = Annotated[T, Mark.FIXED]


def build(section: type[T], data: object) -> T:
    """Turn nested dictionaries into `section`, or raise a SettingError."""
    refuse_unknown_keys(section, data)
    return _build(section, data, "")


def refuse_unknown_keys(section: type, data: object) -> None:
    for key, siblings in _unknown_keys(section, data, ""):
        advice = _suggestion(key, siblings, list(dict(leaves(section))))
        raise SettingError(key, f"is not a setting. {advice}")


def leaves(section: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every setting's dotted key and annotation."""
    for name, annotation in _fields(section).items():
        if _is_group(annotation):
            yield from leaves(annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, annotation


def groups(section: type) -> dict[str, type]:
    return {name: kind for name, kind in _fields(section).items() if _is_group(kind)}


def flatten(settings: Any) -> dict[str, Any]:
    """Return every setting's value, by dotted key."""
    values = {}
    for key, _ in leaves(type(settings)):
        value = settings
        for name in key.split("."):
            value = getattr(value, name)
        is_groups = isinstance(value, list) and any(map(dataclasses.is_dataclass, value))
        values[key] = [flatten(group) for group in value] if is_groups else value
    return values


def changed(settings: T, changes: Mapping[str, Any]) -> T:
    """Return a copy with other values at some dotted keys."""
    inner: dict[str, dict[str, Any]] = {}
    values = {key: value for key, value in changes.items() if "." not in key}
    for key in changes.keys() - values.keys():
        group, _, rest = key.partition(".")
        inner.setdefault(group, {})[rest] = changes[key]
    values |= {group: changed(getattr(settings, group), inner[group]) for group in inner}
    return dataclasses.replace(settings, **values)  # type: ignore[type-var]


def defaults(section: type) -> dict[str, Any]:
    values = {}
    annotations = _fields(section)
    for field in dataclasses.fields(section):
        annotation = annotations[field.name]
        if _is_group(annotation):
            values[field.name] = defaults(annotation)
        elif field.default is not dataclasses.MISSING:
            values[field.name] = field.default
    return values


def flat_defaults(section: type) -> dict[str, Any]:
    """Return the settings' defaults, by dotted key."""
    values, nested = {}, defaults(section)
    for key, _ in leaves(section):
        with suppress(KeyError):
            values[key] = functools.reduce(operator.getitem, key.split("."), nested)
    return values


def fixed_keys(section: type) -> set[str]:
    return {key for key, annotation in leaves(section) if Mark.FIXED in _unwrap(annotation)[1]}


def is_free_text(annotation: Any) -> bool:
    """Return whether a setting holds the user's own words, and not a path, name or choice."""
    kind, notes = _unwrap(annotation)
    if Mark.PATH in notes or Mark.NAME in notes:
        return False
    return any(map(is_free_text, get_args(kind))) if _is_union(kind) else kind is str


def accepted_types(annotation: Any) -> set[type]:
    """Return the outermost types of a setting's values, such as {str, NoneType}."""
    kind, _ = _unwrap(annotation)
    if _is_union(kind):
        return set().union(*map(accepted_types, get_args(kind)))
    return {str if get_origin(kind) is Literal else get_origin(kind) or kind}


def _build(section: type[T], data: object, prefix: str) -> T:
    if data is None:
        data = {}
    if not isinstance(data, Mapping):
        raise SettingError(prefix.rstrip("."), f"must be a group of settings, not {data!r}.")
    annotations, values = _fields(cast(type, section)), {}
    for field in dataclasses.fields(section):  # type: ignore[arg-type]
        key, annotation = prefix + field.name, annotations[field.name]
        if _is_group(annotation):
            values[field.name] = _build(annotation, data.get(field.name), f"{key}.")
        elif field.name in data:
            values[field.name] = _checked(annotation, data[field.name], key)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise SettingError(key, f"is required. Add it to the file, or pass {key}=...")
    try:
        return section(**values)
    except SettingError as error:
        raise SettingError(prefix + error.key, error.problem) from None


def _unknown_keys(section: type, data: object, prefix: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each unknown key, with the known ones of its group."""
    annotations = _fields(section)
    for name, value in data.items() if isinstance(data, Mapping) else ():
        if name not in annotations:
            yield f"{prefix}{name}", [prefix + known for known in annotations]
        elif _is_group(annotations[name]):
            yield from _unknown_keys(annotations[name], value, f"{prefix}{name}.")


def _suggestion(key: str, siblings: list[str], everywhere: list[str]) -> str:
    def likeness(known: str) -> tuple[float, bool]:
        typed, name = (text.rpartition(".")[2].lower() for text in (key, known))
        return difflib.SequenceMatcher(None, typed, name).ratio(), known in siblings

    nearest = max([*siblings, *everywhere], key=likeness)
    # The same name may mean something else in another group.
    beside = max(siblings, key=likeness)
    if nearest not in siblings and "." in key and likeness(beside)[0] >= 0.7:
        return f"Did you mean {beside}, or {nearest}?"
    if likeness(nearest)[0] >= 0.6:
        return f"Did you mean {nearest}?"
    return f"Beside it there can be: {', '.join(known.rpartition('.')[2] for known in siblings)}."


def _checked(annotation: Any, value: Any, key: str) -> Any:
    kind, _ = _unwrap(annotation)
    if not is_free_text(annotation) and redact(repr(value)) != repr(value):
        raise SettingError(
            key,
            "has a URL with a login or a query, which would be saved with the run. Put credentials "
            "in the environment (HF_TOKEN, AWS_ACCESS_KEY_ID, ...) or in ~/.netrc.",
        )
    if get_origin(kind) is list and _is_group(group := get_args(kind)[0]):
        return _groups(group, value, key)
    try:
        return _convert(annotation, value)
    except ValueError:
        quotable = str in accepted_types(annotation) and isinstance(value, int | float)
        advice = " Put it in quotes if it is meant as text." if quotable else ""
        raise SettingError(key, f"must be {describe(annotation)}, not {value!r}.{advice}") from None


def _groups(group: type[T], entries: object, key: str) -> list[T]:
    """Build a list of groups. It is one setting, which is only ever replaced whole."""
    if not isinstance(entries, list) or not entries:
        names = ", ".join(_fields(cast(type, group)))
        raise SettingError(key, f"must be a list of groups of {names}, not {entries!r}.")
    groups = []
    for number, entry in enumerate(entries, 1):
        try:
            groups.append(build(group, entry))
        except SettingError as error:
            problem = str(error).strip().partition(" Add it to the file")[0]
            raise SettingError(key, f"has a mistake in entry {number}: {problem}") from None
    return groups


def _convert(annotation: Any, value: Any) -> Any:
    kind, notes = _unwrap(annotation)
    converted = _convert_type(kind, value)
    if not all(note.holds(converted) for note in notes if isinstance(note, Rule)):
        raise ValueError
    return _absolute(converted) if Mark.PATH in notes else converted


def _convert_type(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if _is_union(kind):
        for option in arguments:
            with suppress(ValueError):
                return _convert(option, value)
    elif origin is Literal:
        word = "no" if value is False else value  # YAML reads a bare `no` as false.
        if word in arguments:
            return word
    elif origin is tuple and isinstance(value, list | tuple):
        return tuple(_convert(*pair) for pair in zip(arguments, value, strict=True))
    elif origin is list and isinstance(value, list) and value:
        return [_convert(arguments[0], item) for item in value]
    elif origin is dict and isinstance(value, dict) and value:
        return {_convert(arguments[0], k): _convert(arguments[1], v) for k, v in value.items()}
    elif type(value) is kind and kind in (bool, int, str, types.NoneType):
        return value
    elif kind in (int, float) and type(value) in (int, float, str):
        number = float(value)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    raise ValueError


def describe(annotation: Any) -> str:
    """Say in words what a setting accepts."""
    kind, notes = _unwrap(annotation)
    origin, arguments = get_origin(kind), get_args(kind)
    rules = " and ".join(note.wording for note in notes if isinstance(note, Rule))
    if _is_union(kind):
        return ", or ".join(map(describe, arguments))
    if origin is Literal:
        return "one of " * (len(arguments) > 1) + ", ".join(arguments)
    if origin is tuple:
        return f"a list of {len(arguments)} values, each {describe(arguments[0])}"
    if origin is list:
        is_choice = get_origin(arguments[0]) is Literal
        return f"a list, each {describe(arguments[0])}" if is_choice else "a list of such"
    if origin is dict:
        return f"a mapping from such to {describe(arguments[1])}"
    if kind in (int, float):
        return f"a {'whole ' if kind is int else ''}number {rules and f'({rules})'}".rstrip()
    return rules or {bool: "true or false", str: "text", types.NoneType: "null"}[kind]


def _absolute(source: Any) -> Any:
    """Make existing paths absolute. Others may be Hugging Face ids, or are reported later."""
    if isinstance(source, list):
        return [_absolute(part) for part in source]
    if isinstance(source, dict):
        return {_absolute(part): weight for part, weight in source.items()}
    if is_url(source):
        return source
    if whole := _anchored(source):
        return whole
    parts = [_anchored(part.strip()) for part in source.split(",") if part.strip()]
    return ",".join(filter(None, parts)) if all(parts) else str(Path(source).expanduser())


def _anchored(pattern: str) -> str | None:
    path = Path(pattern).expanduser()
    found = os.path.exists(path) or any(glob.iglob(str(path), recursive=True))  # noqa: PTH110, PTH207
    return str(path.absolute()) if found else None


@functools.cache
def _fields(section: type) -> dict[str, Any]:
    hints = get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def _unwrap(annotation: Any) -> tuple[Any, tuple[Any, ...]]:
    if get_origin(annotation) is Annotated:
        return annotation.__origin__, annotation.__metadata__
    return annotation, ()


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, types.UnionType)


def _is_group(annotation: Any) -> bool:
    return isinstance(annotation, type) and dataclasses.is_dataclass(annotation)
