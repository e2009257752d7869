"""A causal language model on scientific text, with a curriculum and four auxiliary losses."""

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.science_lm import vortex
from trainer.recipes.science_lm.settings import ScienceSettings

_SUMMARY = "Vortex's own settings. Add model_name_or_path=MODEL train_files=FILE."

RECIPE = Declaration(
    recipe="trainer.recipes.science_lm.recipe:ScienceLM",
    settings=ScienceSettings,
    translator=vortex,
    configs={PACKAGE / "configs/vortex.json": _SUMMARY},
)
