"""URSA's own training objective, on grids of codes from parquet."""

from trainer.declaration import Declaration
from trainer.recipes.denoise import commands
from trainer.recipes.denoise.encode_command import encode
from trainer.recipes.denoise.settings import DenoiseSettings

RECIPE = Declaration(
    recipe="trainer.recipes.denoise.recipe:Denoise",
    settings=DenoiseSettings,
    data_commands={"digits": commands.digits, "shapes": commands.shapes, "encode": encode},
    parallel_commands=["encode"],
    made_by={"data/digits": "digits", "data/shapes": "shapes"},
)
