"""From the arguments of `train` and `plan`, ours or another program's, to a request."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from trainer.commands.configs import declared_configs
from trainer.config.load import Request, parse_overrides, read_request, request_from_arguments
from trainer.recipes import declarations, load_recipe
from trainer.recipes.declaration import CommandLine


def foreign_command(
    arguments: Sequence[str], ranks: int | None, planning: bool = False
) -> CommandLine | None:
    for declared in declarations().values():
        if declared.command_line and declared.command_line.recognises(arguments):
            return declared.command_line(arguments, ranks, planning)
    return None


def own_request(arguments: Sequence[str], default: str | None = None) -> Request:
    overrides = parse_overrides(arguments)
    name = overrides.pop("config", "")
    if not Path(name).is_file() and (path := declared_configs().get(name)):
        return dataclasses.replace(read_request(path), overrides=overrides)
    return request_from_arguments(arguments, default)


def check_for_run(path: Path, arguments: Sequence[str]) -> None:
    """Report a mistaken setting for a run's folder now, and not once torch has loaded."""
    config = path / "config.yaml"
    # Some pipelines have a config.yaml of their own.
    if config.is_file() and not (path / "transformer").is_dir():
        load_recipe(read_request(config, [word for word in arguments if "=" in word]))


def request_to_plan(arguments: Sequence[str], gpus: int | None) -> tuple[Request, int]:
    """The settings, and the number of ranks to plan for."""
    if command := foreign_command(arguments, gpus, planning=True):
        return command.request(), command.ranks
    return own_request(arguments), gpus or 8
