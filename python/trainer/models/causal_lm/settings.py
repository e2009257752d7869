"""A causal language model's settings, apart from the code that needs torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainer.config.schema import Count, Fixed, Location, NonNegative, Rule, Whole
from trainer.config.settings import PeftSettings
from trainer.errors import SettingError

Quantization = Literal["int8", "int4"]
_RANK_WHEN_QUANTISED = 16


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    max_new_tokens: Count = 64
    """The longest continuation."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")] = 1.0
    """Draw from the likeliest tokens that hold this much probability."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(PeftSettings):
    name_or_path: Location
    """A folder or Hugging Face id."""
    from_scratch: Fixed[bool] = False
    """Take only the config and tokenizer, and start from the model's own random weights."""
    quantization: Fixed[Quantization | None] = None
    """`int8` or `int4`: freeze the blocks' linear layers in that form, and train LoRA."""
    lora_rank: Fixed[Whole | None] = None  # type: ignore[assignment]
    """0 trains every weight. Null is 16 if the model is quantised, else 0."""

    def __post_init__(self) -> None:
        if self.quantization and not self.rank:
            raise SettingError("lora_rank", "must be above 0: quantised weights cannot train.")
        if self.from_scratch and self.rank:
            raise SettingError(
                "from_scratch", "would freeze random weights: it takes no quantization or LoRA."
            )
        super().__post_init__()

    @property
    def rank(self) -> int:
        if self.lora_rank is None:
            return _RANK_WHEN_QUANTISED if self.quantization else 0
        return self.lora_rank
