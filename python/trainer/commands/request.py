"""Find the shipped configs, and turn the arguments of `train` and `plan` into a request."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from trainer.config.load import (
    PACKAGE,
    Request,
    find_config,
    parse_overrides,
    read_request,
    request_from_arguments,
)
from trainer.io.files import read_text
from trainer.recipes import declarations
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


def request_to_plan(arguments: Sequence[str], gpus: int | None) -> tuple[Request, int]:
    """Return the request, and the number of ranks to plan for."""
    if command := foreign_command(arguments, gpus, planning=True):
        return command.request(), command.ranks
    return own_request(arguments), gpus or 8


def declared_configs() -> dict[str, Path]:
    return {path.stem: path for path in _summaries()}


def show_configs(name: str | None) -> None:
    folder, summaries = PACKAGE / "configs", _summaries()
    paths = [*sorted(folder.glob("*.*")), *summaries, *sorted(folder.glob("launch/*"))]
    shipped = {path.stem: path for path in paths}
    if name:
        print(read_text(shipped.get(name) or find_config(name)), end="")
        return
    for stem, path in shipped.items():
        comments = (line[2:] for line in read_text(path).splitlines() if line.startswith("# "))
        print(f"{stem:<28}{summaries.get(path) or next(comments, '')}")


def _summaries() -> dict[Path, str]:
    return {path: text for each in declarations().values() for path, text in each.configs.items()}
