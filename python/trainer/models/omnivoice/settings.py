"""OmniVoice's settings, apart from the code that needs torch."""

from dataclasses import dataclass, field

from trainer.config.schema import (
    Count,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import PeftSettings
from trainer.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class AudioConfig:
    num_audio_codebook: Fixed[Count] = 8
    """Codes per frame."""
    audio_vocab_size: Fixed[Count] = 1025
    """Ids per codebook, including the mask's."""
    audio_mask_id: Fixed[Whole] = 1024
    """The id of a masked cell."""
    audio_codebook_weights: list[NonNegative] = field(
        default_factory=lambda: [8, 8, 6, 6, 4, 4, 2, 2]
    )
    """The weight of each codebook's loss."""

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


@dataclass(frozen=True, kw_only=True)
class ProcessorSettings:
    drop_cond_ratio: Fraction = 0.1
    """The chance of audio without any text, which guidance needs."""
    prompt_ratio_range: tuple[Fraction, Fraction] = (0.0, 0.3)
    """The share of frames kept unmasked, as a voice prompt."""
    mask_ratio_range: tuple[Fraction, Fraction] = (0.0, 1.0)
    """The share of the other cells that are masked."""
    language_ratio: Fraction = 0.8
    """The chance of using a label's language."""
    use_pinyin_ratio: Fraction = 0.3
    """The chance of using a label's pinyin."""
    instruct_ratio: Fraction = 1.0
    """The chance of using a label's instruction."""
    only_instruct_ratio: Fraction = 0.5
    """The chance that a sample with an instruction has no voice prompt."""

    def __post_init__(self) -> None:
        for name in ("prompt_ratio_range", "mask_ratio_range"):
            low, high = getattr(self, name)
            if low > high:
                raise SettingError(name, f"must be [lowest, highest], not [{low}, {high}].")


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    num_step: Count = 32
    """Model calls per utterance; also `--steps`."""
    guidance_scale: NonNegative = 2.0
    """0 is none. `--guidance` counts from 1, so `--guidance 3` is the same as 2."""
    t_shift: Positive = 0.1
    """Below 1, early steps reveal fewer cells."""
    layer_penalty_factor: NonNegative = 5.0
    """How strongly earlier codebooks go first."""
    position_temperature: NonNegative = 5.0
    """Noise in the choice of cells."""
    class_temperature: NonNegative = 0.0
    """Noise in the choice of codes."""
    denoise: bool = True
    """With `speech.reference_audio`, ask for speech without its background noise."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(PeftSettings, AudioConfig):
    llm_name_or_path: Location = "Qwen/Qwen3-0.6B"
    """The backbone and tokenizer of a fresh model."""
    init_from_checkpoint: Location | None = None
    """Start from an OmniVoice checkpoint, whose audio settings then apply."""
    codec: Location | None = None
    """The codec that makes WAV files, and is copied into the result. Null is the one that
    `data tts` encoded the data with, or else the checkpoint's."""

    def __post_init__(self) -> None:
        AudioConfig.__post_init__(self)
        PeftSettings.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class SpeechSettings:
    """How `sample` speaks its prompts."""

    language: Text | None = None
    """For `sample`, spelt as `language_id` is in the labels: `en`, not `English`. One that
    no label had is refused."""
    instruct: Text | None = None
    """An instruction, as in the labels."""
    seconds: Positive | None = None
    """The speech's length, which `--frames` also sets. Null estimates it, at the pace of
    `reference_audio` or else 14 letters per second."""
    reference_audio: Location | None = None
    """A voice to continue, as audio or `.npy` codes."""
    reference_text: Text | None = None
    """The transcript of `reference_audio`."""

    def __post_init__(self) -> None:
        if bool(self.reference_audio) != bool(self.reference_text):
            raise SettingError("reference_audio", "and speech.reference_text go together.")
