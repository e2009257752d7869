"""Diffusion-DPO on codes: move an URSA model towards the winners of stored pairs."""

from trainer.declaration import Declaration
from trainer.recipes.preference.settings import PreferenceSettings

RECIPE = Declaration(
    recipe="trainer.recipes.preference.recipe:Preference",
    settings=PreferenceSettings,
    made_by={"data/my_pairs": "encode"},
)
