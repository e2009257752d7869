"""Supervised fine-tuning of DiffusionGemma on prompts and responses."""

from trainer.recipes.declaration import Declaration
from trainer.recipes.text_diffusion import commands
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings

RECIPE = Declaration(
    recipe="trainer.recipes.text_diffusion.recipe:TextDiffusion",
    settings=TextDiffusionSettings,
    data_commands={"pubmedqa": commands.pubmedqa, "qa-tiny": commands.qa_tiny},
    made_by={"data/pubmedqa": "pubmedqa", "data/qa-tiny": "qa-tiny"},
)
