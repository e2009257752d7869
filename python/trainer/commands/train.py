"""From the command line to a run: the shipped configs, the request, and `train` itself."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path

from trainer.commands.advice import advising
from trainer.commands.launch import launched_ranks, start_ranks
from trainer.config.load import (
    PACKAGE,
    Request,
    find_config,
    parse_overrides,
    read_request,
    request_from_arguments,
)
from trainer.config.manual import entries
from trainer.io.files import read_text
from trainer.io.terminal import log
from trainer.recipes import declaration_of, declarations, load_recipe, recipe_name
from trainer.recipes.declaration import CommandLine


def train_as_asked(arguments: Sequence[str]) -> None:
    launched = launched_ranks()
    if command := foreign_command(arguments, launched):
        if command.ranks > 1 and not launched:
            start_ranks(arguments, command.ranks)
        _train(command.request())
        return
    given = parse_overrides(arguments)
    asked = [d for name, d in declarations().items() if given.get("recipe", name) == name]
    request = own_request(arguments, default=next((d.demo for d in asked if d.demo), None))
    if "config" not in given:
        log.info("Running the demo. For a run of your own, give config=FILE; see --help.")
    _train(request)


def print_settings(arguments: Sequence[str]) -> None:
    """Print the settings of a config's recipe, or of the one that `recipe=NAME` names."""
    if command := foreign_command(arguments, None, planning=True):
        request = command.request()
    elif "config" in (given := parse_overrides(arguments)):
        request = own_request(arguments)
    else:
        request = Request(Path("The command line"), {}, given)
    name, _ = recipe_name(request)
    print(f"The settings of {name}, with their defaults. A resume may not change those with †.\n")
    for entry in entries(declaration_of(name).settings):
        print(f"{entry.key}{' †' * entry.is_fixed} = {entry.default}")
        print(textwrap.indent(textwrap.fill(entry.meaning, 96, break_on_hyphens=False), "    "))


def _train(request: Request) -> None:
    recipe, settings = load_recipe(request)
    from trainer.engine.loop import train

    with advising(settings):
        run = train(recipe, settings)
    if run and (report := declaration_of(settings.recipe).report):
        report(run)


def foreign_command(
    arguments: Sequence[str], ranks: int | None, planning: bool = False
) -> CommandLine | None:
    for declared in declarations().values():
        if declared.command_line and declared.command_line.recognises(arguments):
            return declared.command_line(arguments, ranks, planning)
    return None


def own_request(arguments: Sequence[str], default: str | None = None) -> Request:
    overrides = parse_overrides(arguments)
    name, declared = overrides.pop("config", ""), {path.stem: path for path in _summaries()}
    if not Path(name).is_file() and (path := declared.get(name)):
        return dataclasses.replace(read_request(path), overrides=overrides)
    return request_from_arguments(arguments, default)


def request_to_plan(arguments: Sequence[str], gpus: int | None) -> tuple[Request, int]:
    """Return the request, and the number of ranks to plan for."""
    if command := foreign_command(arguments, gpus, planning=True):
        return command.request(), command.ranks
    return own_request(arguments), gpus or 8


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
