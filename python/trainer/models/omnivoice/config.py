"""The audio side of a model's config.json."""

from dataclasses import dataclass, field
from pathlib import Path

from trainer.config.schema import Count, Fixed, NonNegative, Whole
from trainer.errors import SettingError
from trainer.models.pretrained import config_in

MODEL_TYPE = "omnivoice"
CODEC_FOLDER = "audio_tokenizer"


def is_checkpoint(folder: Path) -> bool:
    return config_in(folder).get("model_type") == MODEL_TYPE


@dataclass(frozen=True, kw_only=True)
class AudioConfig:
    num_audio_codebook: Fixed[Count] = 8
    audio_vocab_size: Fixed[Count] = 1025
    audio_mask_id: Fixed[Whole] = 1024
    audio_codebook_weights: list[NonNegative] = field(
        default_factory=lambda: [8, 8, 6, 6, 4, 4, 2, 2]
    )

    def __post_init__(self) -> None:
        weights, codebooks = self.audio_codebook_weights, self.num_audio_codebook
        if not 0 < self.audio_mask_id < self.audio_vocab_size:
            raise SettingError(
                "audio_mask_id",
                f"must be above every code and below audio_vocab_size={self.audio_vocab_size}.",
            )
        if len(weights) != codebooks or not any(weights):
            raise SettingError(
                "audio_codebook_weights",
                f"must have a number for each of the {codebooks} codebooks, and not only zeros.",
            )
