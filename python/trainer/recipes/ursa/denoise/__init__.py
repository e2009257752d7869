"""URSA's own training objective, on grids of codes from parquet."""

from typing import Any

from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.denoise import commands
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.encode import encode


def _defaults(settings: DenoiseSettings) -> dict[str, Any]:
    from trainer.recipes.ursa.defaults import prompt_defaults

    own = settings.denoise
    return {} if own.from_scratch else prompt_defaults(settings, "denoise", own.model, own.weights)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.denoise.recipe:Denoise",
    settings=DenoiseSettings,
    defaults=_defaults,
    data_commands={"digits": commands.digits, "shapes": commands.shapes, "encode": encode},
    parallel_commands=["encode"],
    made_by={"data/digits": "digits", "data/shapes": "shapes"},
)
