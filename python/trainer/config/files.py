"""Read YAML and JSON settings as plain data, leaving references and escapes as written."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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


class TooLarge(Exception):
    """Settings exceed a limit. The message is a predicate, such as "is nested too deep"."""


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON file of keys and values. Tags that would run code are refused."""
    text = read_text(path)
    try:
        data = _shallow(read_json(path)) if path.suffix.lower() == ".json" else _from_yaml(text)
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
    """Parse an argument's value as YAML."""
    return _load(text, partial(OmegaConf.from_dotlist, [f"value={text}"]))["value"]


def line_of(path: Path, key: str) -> int | None:
    with suppress(yaml.YAMLError, KeyError, TypeError, IndexError, UserError):
        node: Any = yaml.compose(read_text(path), _LOADER)
        for name in key.split("."):
            label, node = {entry[0].value: entry for entry in node.value}[name]
        return int(label.start_mark.line) + 1
    return None


def _from_yaml(text: str) -> Any:
    nodes = (event for event in yaml.parse(text, _LOADER) if isinstance(event, yaml.NodeEvent))
    if not isinstance(next(nodes, None), yaml.MappingStartEvent):
        return None
    return _load(text, partial(OmegaConf.create, text, max_yaml_expanded_nodes=MAX_VALUES))


def _load(text: str, create: Callable[[], Any]) -> Any:
    """Return the data of the config that `create` makes from `text`. OmegaConf limits its size."""
    # Under PyYAML 6.0.3, deep nesting overflows the C stack. Parsing to events does not recurse.
    steps = (
        isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        for event in yaml.parse(text, _LOADER)
    )
    if any(depth > MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise TooLarge(_TOO_DEEP)
    try:
        return _shallow(_as_written(create()))
    except RecursionError:  # Aliases can nest deeper than the text does.
        raise TooLarge(_TOO_DEEP) from None
    except yaml.constructor.ConstructorError as error:
        # OmegaConf's message goes on to suggest options that users cannot set here.
        cause, has_link, _ = str(error.problem).partition(". See https://omegaconf")
        if has_link:
            raise TooLarge(f"is too large: {cause}. Name folders or globs, not each file") from None
        raise


def _shallow(data: Any, depth: int = 0) -> Any:
    """Return `data`, unless it is nested too deeply."""
    if isinstance(data, dict | list):
        if depth == MAX_DEPTH:
            raise TooLarge(_TOO_DEEP)
        for item in data.values() if isinstance(data, dict) else data:
            _shallow(item, depth + 1)
    return data


def _as_written(config: Any, data: Any = None) -> Any:
    """Convert a config to plain data, restoring the escape that OmegaConf drops from a `???`."""
    data = OmegaConf.to_container(config) if data is None else data
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        if isinstance(value, dict | list):
            _as_written(config[key], value)
        elif GAP.fullmatch(str(value)) and not OmegaConf.is_missing(config, key):
            data[key] = f"\\{value}"
    return data
