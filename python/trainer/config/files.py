"""YAML and JSON as plain data, within limits. References and escapes stay as they were written."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.errors import UserError
from trainer.io.files import read_json, read_text

MAX_DEPTH = 32
MAX_VALUES = 250_000
# OmegaConf takes `???` for a value that is yet to be given, and a backslash before it as an escape.
GAP = re.compile(r"\\*\?\?\?")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"holds more than {MAX_VALUES:,} keys and values. Name folders or globs, not each file"


class TooLarge(Exception):
    """Says which limit is passed."""


def read_mapping(path: Path) -> dict[str, Any]:
    """YAML tags that would build objects are refused."""
    text = read_text(path)
    try:
        data = _from_json(path) if path.suffix.lower() == ".json" else _from_yaml(text)
    except TooLarge as error:
        raise UserError(f"{path} {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " It has no-break spaces: retype them." if "\xa0" in text else ""
        hint += " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        raise UserError(f"{path}, line {line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise UserError(f"{path}: not valid settings: {' '.join(str(error).split())}") from None
    if not isinstance(data, dict):
        raise UserError(f"{path} holds no settings: expected keys, each with a value.")
    return data


def parse_value(text: str) -> Any:
    """An argument's value, as YAML."""
    _check_yaml(text)
    return _as_written(OmegaConf.from_dotlist([f"value={text}"]))["value"]


def line_of(path: Path, key: str) -> int | None:
    with suppress(yaml.YAMLError, KeyError, TypeError, IndexError, UserError):
        node: Any = yaml.compose(read_text(path), _LOADER)
        for name in key.split("."):
            label, node = {entry[0].value: entry for entry in node.value}[name]
        return int(label.start_mark.line) + 1
    return None


def _from_json(path: Path) -> Any:
    data = read_json(path)
    if sum(_sizes(data, 0)) > MAX_VALUES:
        raise TooLarge(_TOO_MANY)
    return data


def _sizes(value: Any, depth: int) -> Iterator[int]:
    if isinstance(value, dict | list):
        if depth == MAX_DEPTH:
            raise TooLarge(_TOO_DEEP)
        yield len(value) * (2 if isinstance(value, dict) else 1)
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sizes(item, depth + 1)


def _from_yaml(text: str) -> Any:
    if not isinstance(_check_yaml(text), yaml.MappingStartEvent):
        return None
    return _as_written(OmegaConf.create(text, max_yaml_expanded_nodes=MAX_VALUES))


def _check_yaml(text: str) -> yaml.Event | None:
    """Measure what aliases expand to, before anything is built. Returns the outermost node."""
    outermost, count = None, 0
    # For each collection that is open: its anchor, the count before it, and its height so far.
    opened: list[list[Any]] = []
    anchored: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, _LOADER):
        size, height = 0, 0
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before, height = opened.pop()
            height += 1
            anchored[anchor] = count - before, height
        elif isinstance(event, yaml.NodeEvent):
            outermost, size = outermost or event, 1
            if isinstance(event, yaml.AliasEvent):
                size, height = anchored.get(event.anchor, (1, 0))
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append([event.anchor, count, 0])
        count += size
        if opened:
            opened[-1][2] = max(opened[-1][2], height)
        if len(opened) + height > MAX_DEPTH:
            raise TooLarge(_TOO_DEEP)
        if count > MAX_VALUES:
            raise TooLarge(_TOO_MANY)
    return outermost


def _as_written(config: Any, data: Any = None) -> Any:
    """OmegaConf drops the escape of a `???` as it reads, which would then make it a gap."""
    data = OmegaConf.to_container(config) if data is None else data
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            _as_written(config[key], value)
        elif GAP.fullmatch(str(value)) and not OmegaConf.is_missing(config, key):
            data[key] = f"\\{value}"
    return data
