"""One folder per recipe. Each declares itself as `RECIPE`, without importing torch."""

import dataclasses
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from trainer.config.load import Request, read_request, shipped_configs
from trainer.config.schema import flatten
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes.declaration import Declaration
from trainer.runs import migrations
from trainer.runs.folder import RunFolder, is_run_config

if TYPE_CHECKING:
    from trainer.engine.recipe import Recipe

BUILT_IN = {
    "distill": "ursa.distill",
    "denoise": "ursa.denoise",
    "preference": "ursa.preference",
    "tts": "tts",
    "dpo": "dpo",
    "text_diffusion": "text_diffusion",
    "science_lm": "science_lm",
}
_GROUP = "trainer.recipes"


def declarations() -> dict[str, Declaration]:
    """Return every installed recipe's declaration, by name."""
    return {name: declaration_of(name) for name in _modules()}


def declaration_of(name: str) -> Declaration:
    module = _modules()[name]
    declared = None if ":" in module else getattr(import_module(module), "RECIPE", None)
    if not isinstance(declared, Declaration):
        raise UserError(
            f"The entry point of the recipe {name} is {module}. It must name a module that has "
            "RECIPE, a trainer.api.Declaration."
        )
    return declared


def recipe_name(request: Request) -> tuple[str, bool]:
    """Return the recipe that a request is for, and whether the file is another program's."""
    known = _modules()
    # Files from elsewhere name no recipe, but may have a group of settings that is named for one.
    in_file = request.data.get("recipe") or next((n for n in known if n in request.data), None)
    name = request.overrides.get("recipe") or in_file
    if in_file is None and not (name and {"experiment", "training"} & request.data.keys()):
        certainty = {
            other: declared.translator.certainty(request)
            for other, declared in declarations().items()
            if declared.translator and name in (None, other)
        }
        if any(certainty.values()):
            return max(certainty, key=certainty.__getitem__), True
    if not isinstance(name, str) or name not in known:
        problem = "names no recipe" if name is None else f"names an unknown recipe, {name}"
        raise UserError(f"{request.path} {problem}. Set `recipe:` to one of {', '.join(known)}.")
    return name, False


def load_recipe(request: Request, is_saved: bool = False) -> tuple[type["Recipe[Any]"], Settings]:
    """Check a request's settings, and only then import its recipe, which loads torch."""
    settings = load_settings(request, is_saved)
    return declaration_of(settings.recipe).load(), settings


def load_settings(request: Request, is_saved: bool = False) -> Settings:
    """Build a request's settings. A run's saved ones are complete, and take no model's defaults."""
    if is_saved or is_run_config(request.path):
        request = dataclasses.replace(request, data=migrations.upgrade_config(request.data))
    name, is_foreign = recipe_name(request)
    declared = declaration_of(name)
    if is_foreign and declared.translator:
        overrides = {key: text for key, text in request.overrides.items() if key != "recipe"}
        request = declared.translator.translate(dataclasses.replace(request, overrides=overrides))
    settings = request.settings(declared.settings, recipe=name)
    is_shipped = request.path.resolve() in (path.resolve() for path in shipped_configs().values())
    if is_shipped and declared.predates and declared.predates(settings):
        stored = read_request(RunFolder(settings.experiment.folder).config)
        log.warning(
            f"An earlier release's {request.path.stem} began this run, so it keeps the settings in "
            f"{stored.path}. To start afresh with today's, give experiment.resume=false."
        )
        # Where the run is, and whether it resumes, are for this command to say.
        data = stored.data | {"experiment": request.data["experiment"]}
        return load_settings(Request(stored.path, data, request.overrides))
    if declared.defaults and not is_saved and (defaults := declared.defaults(settings)):
        usual = flatten(settings)
        settings = request.with_defaults(defaults).settings(declared.settings, recipe=name)
        if taken := [f"{k}={v!r}" for k, v in flatten(settings).items() if v != usual[k]]:
            log.info(f"Taken from the model: {', '.join(taken)}.")
    return settings


def _modules() -> dict[str, str]:
    """Return each recipe's module. Only installed packages add any: settings never name code."""
    built_in = {name: f"{__name__}.{package}" for name, package in BUILT_IN.items()}
    added = [point for point in entry_points(group=_GROUP) if point.name not in built_in]
    return built_in | {point.name: point.value for point in added}
