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
    """A settings file's content and the `a.b=value` arguments, still unchecked."""

    path: Path
    data: dict[str, Any]
    overrides: dict[str, str]

    def settings(self, section: type[T], **fallback: Any) -> T:
        """Merge defaults, file and overrides, fill in `${a.b}` references, and check the result."""
        annotations = dict(schema.leaves(section))
        try:
            data = _merged(schema.defaults(section), {**fallback, **self.data})
            for key, text in self.overrides.items():
                update = nested({key: _value(key, text, annotations.get(key))})
                data = _merged(data, update, replace=key if key in annotations else "")
            # First, or a mistyped key would be reported as a broken reference to it.
            schema.refuse_unknown_keys(section, data)
            return schema.build(section, _resolved(data))
        except SettingError as error:
            raise UserError(redact(f"{self._origin(error.key)}: {error}")) from None

    def with_defaults(self, values: Mapping[str, Any]) -> "Request":
        """Add `values`, by dotted key, wherever the user wrote nothing."""
        return dataclasses.replace(self, data=_merged(nested(literal(dict(values))), self.data))

    def _origin(self, key: str) -> str:
        for override, text in self.overrides.items():
            if f"{override}.".startswith(f"{key}."):
                return f"argument {override}={text}"
        line = line_of(self.path, key)
        return f"{self.path}, line {line}" if line else str(self.path)


def read_request(config: str | Path, arguments: Sequence[str] = ()) -> Request:
    path = find_config(config)
    return Request(path, read_mapping(path), parse_overrides(arguments))


def request_from_arguments(arguments: Sequence[str], default: str | None = None) -> Request:
    """Read the file that `config=FILE` names among the arguments, or else `default`."""
    overrides = parse_overrides(arguments)
    config = overrides.pop("config", default)
    if not config:
        raise UserError("Name the settings with config=FILE. `configs` lists the shipped ones.")
    return dataclasses.replace(read_request(config), overrides=overrides)


def model_settings(
    section: type[T], origin: Path, recorded: Mapping[str, Any], overrides: dict[str, str]
) -> T:
    """Build the settings of a model without a run: `overrides` over `recorded`, by dotted key."""
    applicable = dict(schema.leaves(section))
    for key, text in overrides.items():
        if key not in applicable:
            raise UserError(
                f"{key}={text} does not apply to a model without its run. "
                f"These do: {', '.join(applicable)}."
            )
    return Request(origin, nested(literal(dict(recorded))), overrides).settings(section)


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
    """Turn {"a.b": 1} into {"a": {"b": 1}}."""
    data: dict[str, Any] = {}
    for key, value in dotted.items():
        *groups, name = key.split(".")
        place = data
        for group in groups:
            place = place.setdefault(group, {})
        place[name] = value
    return data


def to_yaml(settings: Any) -> str:
    """Write settings as YAML that loads to the same values."""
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
        return literal(text) if schema.is_free_text(annotation) or GAP.fullmatch(text) else text
    try:
        return parse_value(text)
    except (yaml.YAMLError, OmegaConfBaseException):
        raise SettingError(key, "has a value that is not valid YAML.") from None
    except TooLarge as error:
        raise SettingError(key, f"has a value that {error}.") from None


def _merged(base: dict[str, Any], update: dict[str, Any], replace: str = "") -> dict[str, Any]:
    """Merge groups of settings. The mapping at the dotted key `replace` is a value, not a group."""
    merged = dict(base)
    for name, value in update.items():
        if isinstance(merged.get(name), dict) and isinstance(value, dict) and name != replace:
            value = _merged(merged[name], value, replace.partition(".")[2])
        merged[name] = value
    return merged


def _resolved(data: dict[str, Any]) -> object:
    try:
        config = OmegaConf.create({"_package_": str(PACKAGE), **data})
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        raise SettingError(
            str(error.full_key), rf"cannot be resolved: {cause}. Write \${{ for a literal ${{."
        ) from None
    del resolved["_package_"]
    return resolved
