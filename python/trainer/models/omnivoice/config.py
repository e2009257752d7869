"""What marks a folder as an OmniVoice checkpoint."""

from pathlib import Path

from trainer.models.pretrained import config_in

MODEL_TYPE = "omnivoice"
CODEC_FOLDER = "audio_tokenizer"


def is_checkpoint(folder: Path) -> bool:
    return config_in(folder).get("model_type") == MODEL_TYPE
