"""Offline Diffusion-DPO: move SD3 towards the winners of stored pairs of pictures."""

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.dpo import commands
from trainer.recipes.dpo.settings import DPOSettings
from trainer.recipes.dpo.verl import VerlCommand

_SUMMARY = "verl-omni's arguments for offline DPO, to put on the command line."

RECIPE = Declaration(
    recipe="trainer.recipes.dpo.recipe:DPO",
    settings=DPOSettings,
    command_line=VerlCommand,
    data_commands={"dpo": commands.dpo_pairs, "dpo-dummy": commands.dpo_dummy},
    made_by={"data/pairs.parquet": "dpo"},
    configs={PACKAGE / "configs/verl_offline_dpo.args": _SUMMARY},
)
