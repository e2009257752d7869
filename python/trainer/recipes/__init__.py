"""One folder a recipe. A recipe is imported only when it is asked for."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from trainer.config import omnivoice
from trainer.config.load import Request
from trainer.config.settings import Settings
from trainer.errors import UserError

if TYPE_CHECKING:
    from trainer.engine.recipe import Recipe

_GROUP = "trainer.recipes"
_BUILT_IN = {
    "distill": "trainer.recipes.distill.recipe:Distill",
    "denoise": "trainer.recipes.denoise.recipe:Denoise",
    "dpo": "trainer.recipes.dpo.recipe:DPO",
    "tts": "trainer.recipes.tts.recipe:TTS",
}


def load_recipe(request: Request) -> tuple[type["Recipe[Any]"], Settings]:
    """The recipe that a request is for, and its checked settings."""
    known = _known_recipes()
    name = request.overrides.get("recipe") or request.data.get("recipe")
    if name is None:
        # Files from elsewhere name no recipe, but have a group of settings that is named for one.
        name = next((name for name in known if name in request.data), None)
    if name is None and omnivoice.is_training_config(request):
        name, request = "tts", omnivoice.translate(request)
    if not isinstance(name, str) or name not in known:
        problem = "names no recipe" if name is None else f"names an unknown recipe, {name}"
        raise UserError(f"{request.path} {problem}. Set `recipe:` to one of {', '.join(known)}.")
    recipe = known[name].load()
    return recipe, request.settings(recipe.settings_type, recipe=name)


def _known_recipes() -> Mapping[str, EntryPoint]:
    """Only installed packages can add recipes: a settings file never names code to run."""
    built_in = {name: EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()}
    return {point.name: point for point in entry_points(group=_GROUP)} | built_in
