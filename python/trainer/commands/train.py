"""The `train` command, and its list of a recipe's settings."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from trainer.commands.advice import advising
from trainer.commands.launch import launched_ranks, start_ranks
from trainer.commands.request import foreign_command, own_request
from trainer.config.load import Request, parse_overrides
from trainer.config.manual import entries
from trainer.io.terminal import log
from trainer.recipes import declaration_of, declarations, load_recipe, recipe_name


def train_as_asked(arguments: Sequence[str]) -> None:
    launched = launched_ranks()
    if command := foreign_command(arguments, launched):
        if command.ranks > 1 and not launched:
            start_ranks(arguments, command.ranks)
        _train(command.request())
        return
    given = parse_overrides(arguments)
    is_demo = "config" not in given
    asked = [d for name, d in declarations().items() if given.get("recipe", name) == name]
    request = own_request(arguments, default=next((d.demo for d in asked if d.demo), None))
    if is_demo:
        log.info("Running the demo. For a run of your own, give config=FILE; see --help.")
    _train(request, is_demo)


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


def _train(request: Request, is_demo: bool = False) -> None:
    recipe, settings = load_recipe(request)
    from trainer.engine.loop import train

    with advising(settings):
        run = train(recipe, settings)
    if run and (report := declaration_of(settings.recipe).report):
        report(run, is_demo)
