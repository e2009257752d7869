"""From a settings file and `a.b=value` arguments to checked settings, and back to YAML."""

import dataclasses
import re
import types
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tokenstream import redact
from trainer.config import schema
from trainer.config.files import GAP, MAX_DEPTH, TooLarge, line_of, parse_value, read_mapping
from trainer.errors import SettingError, UserError

T = TypeVar("T")

PACKAGE = Path(__file__).parent.parent


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user wrote, before any recipe has read it."""

    path: Path
    data: dict[str, Any]
    overrides: dict[str, str]

    def settings(self, section: type[T], **fallback: Any) -> T:
        """Defaults, then the file, then the overrides; then `${a.b}` references are filled in."""
        annotations, today = dict(schema.leaves(section)), schema.former_keys(section)
        try:
            data = _merged(schema.defaults(section), _renamed({**fallback, **self.data}, today))
            for key, text in schema.renamed(section, self.overrides).items():
                update = _renamed(nested({key: _value(key, text, annotations.get(key))}), today)
                data = _merged(data, update, replace=key if key in annotations else "")
            # First, or a mistyped key would be reported as a broken reference to it.
            schema.refuse_unknown_keys(section, data)
            return schema.build(section, _resolved(data, today))
        except SettingError as error:
            spellings = [error.key, *(old for old, new in today.items() if new == error.key)]
            raise UserError(redact(f"{self._origin(spellings)}: {error}")) from None

    def with_defaults(self, values: Mapping[str, Any]) -> "Request":
        """`values`, by dotted key, apply wherever the user wrote nothing."""
        return dataclasses.replace(self, data=_merged(nested(literal(dict(values))), self.data))

    def _origin(self, spellings: Sequence[str]) -> str:
        for override, text in self.overrides.items():
            if f"{override}.".startswith(tuple(f"{key}." for key in spellings)):
                return f"argument {override}={text}"
        line = next(filter(None, (line_of(self.path, key) for key in spellings)), None)
        return f"{self.path}, line {line}" if line else str(self.path)


def read_request(config: str | Path, arguments: Sequence[str] = ()) -> Request:
    path = find_config(config)
    return Request(path, read_mapping(path), parse_overrides(arguments))


def request_from_arguments(arguments: Sequence[str], default: str | None = None) -> Request:
    """One of the arguments is `config=FILE`, unless there is a default."""
    overrides = parse_overrides(arguments)
    config = overrides.pop("config", default)
    if not config:
        raise UserError("Name the settings with config=FILE. `configs` lists the shipped ones.")
    return dataclasses.replace(read_request(config), overrides=overrides)


def request_for_sampling(
    origin: Path,
    values: Mapping[str, Any],
    arguments: Sequence[str],
    applicable: Sequence[str],
    compiled: bool,
) -> Request:
    """For a model without its run: `values` by dotted key, under arguments with these prefixes."""
    overrides = parse_overrides(arguments)
    for key, text in overrides.items():
        if not key.startswith(tuple(applicable)):
            raise UserError(
                f"argument {key}={text}: {key} does not apply to sampling from a checkpoint "
                f"without its run. These do: {', '.join(applicable)}."
            )
    required_of_any_run = {"training.max_train_steps": 1, "optimizer.params.lr": 1}
    known = {**required_of_any_run, **values, "training.compile": compiled}
    return Request(origin, nested(literal(known)), overrides)


def shipped_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted((PACKAGE / "configs").glob("*.yaml"))}


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if argument.startswith("-"):
            raise UserError(
                f"{key} is not an option of this command. A setting has no dashes and no spaces: "
                f"{key.lstrip('-')}={text or 'VALUE'}."
            )
        if not equals or not key:
            is_file = Path(argument).suffix in (".yaml", ".yml", ".json")
            advice = "Put no spaces around the =, and quote a value that has some."
            if is_file or argument in shipped_configs():
                advice = f"Did you mean config={argument}?"
            raise UserError(f"{argument!r} is neither a command nor a setting, a.b=value. {advice}")
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"argument {key[:80]}... is nested more than {MAX_DEPTH} deep.")
        overrides[key.lstrip("+")] = text  # Hydra's users add keys with a plus sign.
    return overrides


def nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    data: dict[str, Any] = {}
    for key, value in dotted.items():
        *groups, name = key.split(".")
        place = data
        for group in groups:
            place = place.setdefault(group, {})
        place[name] = value
    return data


def to_yaml(settings: Any) -> str:
    """The resolved settings, as a file that loads to the same values."""
    return OmegaConf.to_yaml(literal(dataclasses.asdict(settings)))


def literal(value: Any) -> Any:
    """Escape a value that is final, so that `${` refers to no setting and `???` is no gap."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if not isinstance(value, str):
        return value
    return f"\\{value}" if GAP.fullmatch(value) else re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def find_config(config: str | Path) -> Path:
    path = Path(config).expanduser()
    if path.is_file():
        return path
    foreign = {file.stem: file for file in sorted((PACKAGE / "configs").glob("*.json"))}
    shipped = shipped_configs() | foreign
    if str(config) in shipped:
        return shipped[str(config)]
    if (path / "config.yaml").is_file():
        raise UserError(f"{config} is a folder. Did you mean config={path / 'config.yaml'}?")
    # Not taken for the shipped one, since the user may mean an edited copy of it.
    advice = [f" Did you mean {name}?" for name in get_close_matches(path.name, shipped, 1)]
    raise UserError(
        f"{config} is not a file, nor a shipped config ({', '.join(shipped)}).{''.join(advice)}"
    )


def _value(key: str, text: str, annotation: Any) -> Any:
    """Read an argument as YAML, unless the setting is text: a prompt may hold anything."""
    accepted = schema.accepted_types(annotation) if annotation else set()
    is_null = types.NoneType in accepted and text in ("null", "None", "~")
    is_collection = list in accepted and text.startswith(("[", "{"))
    if is_null:
        return None
    if str in accepted and bool not in accepted and not is_collection:
        quoted = re.fullmatch(r"""'([^']*)'|"([^"]*)\"""", text)
        text = text[1:-1] if quoted else text
        if schema.is_free_text(annotation):
            return literal(
                text.replace("\\${", "${")
            )  # That escape is not needed, but is accepted.
        return literal(text) if GAP.fullmatch(text) else text
    try:
        return parse_value(text)
    except (yaml.YAMLError, OmegaConfBaseException):
        raise SettingError(key, "has a value that is not valid YAML.") from None
    except TooLarge as error:
        raise SettingError(key, f"has a value that {error}.") from None


def _renamed(data: dict[str, Any], today: Mapping[str, str]) -> dict[str, Any]:
    for old, new in today.items():
        data, found = _without(data, old)
        if found:
            if _without(data, new)[1] not in ([], found):
                raise schema.two_spellings(old, new)
            data = _merged(data, nested({new: found[0]}))
    return data


def _without(data: dict[str, Any], key: str) -> tuple[dict[str, Any], list[Any]]:
    """The rest, and the value at a dotted key if there is one."""
    name, _, deeper = key.partition(".")
    if not deeper and name in data:
        return {other: value for other, value in data.items() if other != name}, [data[name]]
    if not isinstance(data.get(name), dict):
        return data, []
    group, found = _without(data[name], deeper)
    return {**data, name: group}, found


def _merged(base: dict[str, Any], update: dict[str, Any], replace: str = "") -> dict[str, Any]:
    """Merge groups of settings. The mapping at the dotted key `replace` is a value, not a group."""
    merged = dict(base)
    for name, value in update.items():
        if isinstance(merged.get(name), dict) and isinstance(value, dict) and name != replace:
            value = _merged(merged[name], value, replace.partition(".")[2])
        merged[name] = value
    return merged


def _resolved(data: dict[str, Any], today: Mapping[str, str]) -> object:
    # References may name these too.
    extras = {old: f"${{{new}}}" for old, new in today.items()} | {"_package_": str(PACKAGE)}
    try:
        config = OmegaConf.create(_merged(nested(extras), data))
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise SettingError(
            str(error.full_key), rf"cannot be resolved: {cause}. Write \${{ for a literal ${{."
        ) from None
    for key in extras:
        resolved, _ = _without(resolved, key)
    return resolved
