"""One folder a recipe. A recipe is imported only when it is asked for."""

import dataclasses
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trainer.config.load import Request
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.recipes.science_lm import vortex
from trainer.recipes.tts import omnivoice_json

if TYPE_CHECKING:
    from trainer.engine.recipe import Recipe


class _ForeignSettings(Protocol):
    """A module that reads another program's settings file."""

    def is_training_config(self, request: Request) -> bool: ...
    def translate(self, request: Request) -> Request: ...


_GROUP = "trainer.recipes"
_BUILT_IN = {
    "distill": "trainer.recipes.distill.recipe:Distill",
    "denoise": "trainer.recipes.denoise.recipe:Denoise",
    "tts": "trainer.recipes.tts.recipe:TTS",
    "dpo": "trainer.recipes.dpo.recipe:DPO",
    "text_diffusion": "trainer.recipes.text_diffusion.recipe:TextDiffusion",
    "science_lm": "trainer.recipes.science_lm.recipe:ScienceLM",
}
_FOREIGN: dict[str, _ForeignSettings] = {"science_lm": vortex, "tts": omnivoice_json}


def load_recipe(request: Request) -> tuple[type["Recipe[Any]"], Settings]:
    """The recipe that a request is for, and its checked settings."""
    known = _known_recipes()
    # Files from elsewhere name no recipe, but may have a group of settings that is named for one.
    group = next((name for name in known if name in request.data), None)
    in_file = request.data.get("recipe") or group
    name = request.overrides.get("recipe") or in_file
    if in_file is None:
        name, request = _translated(name, request)
    if not isinstance(name, str) or name not in known:
        problem = "names no recipe" if name is None else f"names an unknown recipe, {name}"
        raise UserError(f"{request.path} {problem}. Set `recipe:` to one of {', '.join(known)}.")
    recipe = known[name].load()
    return recipe, request.settings(recipe.settings_type, recipe=name)


def recipe_that_recognises(model: Path) -> type["Recipe[Any]"] | None:
    recipes = (point.load() for point in _known_recipes().values())
    return next((recipe for recipe in recipes if recipe.recognises(model)), None)


def _translated(asked: str | None, request: Request) -> tuple[str | None, Request]:
    is_flat = not {"experiment", "training"} & request.data.keys()
    overrides = {key: text for key, text in request.overrides.items() if key != "recipe"}
    for name, foreign in _FOREIGN.items():
        if (asked is None or (asked == name and is_flat)) and foreign.is_training_config(request):
            return name, foreign.translate(dataclasses.replace(request, overrides=overrides))
    return asked, request


def _known_recipes() -> Mapping[str, EntryPoint]:
    """Only installed packages can add recipes: a settings file never names code to run."""
    built_in = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    added = [point for point in entry_points(group=_GROUP) if point.name not in built_in]
    return built_in | {point.name: point for point in added}
