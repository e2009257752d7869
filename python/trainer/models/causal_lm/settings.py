"""A causal language model's settings, apart from the code that needs torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainer.config.schema import Count, NonNegative, Rule

Quantization = Literal["int8", "int4"]


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    max_new_tokens: Count = 64
    """The longest continuation."""
    temperature: NonNegative = 0.0
    """0 takes the likeliest token."""
    top_p: Annotated[float, Rule(lambda value: 0 < value <= 1, "above 0 and at most 1")] = 1.0
    """Draw from the likeliest tokens that hold this much probability."""
