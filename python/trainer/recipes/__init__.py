"""One folder per recipe. Each declares itself as `RECIPE`, without importing torch."""

import dataclasses
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.load import Request
from trainer.config.schema import flatten
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes.declaration import Declaration

if TYPE_CHECKING:
    from trainer.engine.recipe import Recipe

# The first that recognises a model samples it, so the least particular comes last.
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
    """All but those of packages that name a bare `Recipe` class, which would import torch."""
    return {name: _declared(point) for name, point in _entry_points().items() if not point.attr}


def declaration_of(name: str) -> Declaration:
    return _declared(_entry_points()[name])


def recipe_name(request: Request) -> tuple[str, bool]:
    """The recipe that a request is for, and whether the file is another program's."""
    known = _entry_points()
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
    """The recipe that a request is for, and its settings, which are checked before torch loads.

    The settings that a run has saved are complete, so they take no defaults from its model.
    """
    name, is_foreign = recipe_name(request)
    declared = declaration_of(name)
    if is_foreign and declared.translator:
        overrides = {key: text for key, text in request.overrides.items() if key != "recipe"}
        request = declared.translator.translate(dataclasses.replace(request, overrides=overrides))
    settings = request.settings(declared.settings, recipe=name)
    if declared.defaults and not is_saved and (defaults := declared.defaults(settings)):
        usual = flatten(settings)
        settings = request.with_defaults(defaults).settings(declared.settings, recipe=name)
        if taken := [f"{k}={v!r}" for k, v in flatten(settings).items() if v != usual[k]]:
            log.info(f"Taken from the model: {', '.join(taken)}.")
    return declared.load(), settings


def recipe_that_recognises(model: Path) -> type["Recipe[Any]"] | None:
    recipes = (_declared(point).load() for point in _entry_points().values())
    return next((recipe for recipe in recipes if recipe.recognises(model)), None)


def _declared(point: EntryPoint) -> Declaration:
    if point.attr:
        return Declaration(recipe=point.value, settings=point.load().settings_type)
    declared: Declaration = import_module(point.module).RECIPE
    return declared


def _entry_points() -> dict[str, EntryPoint]:
    """Only installed packages can add recipes: a settings file never names code to run."""
    built_in = {
        n: EntryPoint(n, f"{__name__}.{package}", _GROUP) for n, package in BUILT_IN.items()
    }
    added = [point for point in entry_points(group=_GROUP) if point.name not in built_in]
    return built_in | {point.name: point for point in added}
