"""Masked multi-codebook text to speech, compatible with OmniVoice."""

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.tts import commands, omnivoice_json
from trainer.recipes.tts.settings import TTSSettings

_SUMMARY = "OmniVoice's own training JSON. Add data_config=FILE."

RECIPE = Declaration(
    recipe="trainer.recipes.tts.recipe:TTS",
    settings=TTSSettings,
    translator=omnivoice_json,
    data_commands={"tts": commands.tts_shards, "tts-tiny": commands.tts_tiny},
    made_by={"data/tts-tiny": "tts-tiny"},
    configs={PACKAGE / "configs/omnivoice_train.json": _SUMMARY},
)
