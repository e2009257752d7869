"""DiffusionGemma's settings, apart from the code that needs torch."""

from dataclasses import dataclass
from typing import Annotated

from trainer.config.schema import Count, NonNegative, Positive, Rule
from trainer.config.settings import KernelSettings, PromptLength
from trainer.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class Lengths:
    prompt_length: PromptLength = 1024
    """The most tokens per prompt, including instructions and turn markers."""
    canvas_length: Count = 128
    """Tokens per canvas."""
    canvases: Count = 2
    """The most canvases per response."""

    @property
    def response_length(self) -> int:
        return self.canvases * self.canvas_length


@dataclass(frozen=True, kw_only=True)
class SamplerSettings:
    steps: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 32
    """Noise levels from pure noise to text, with a model call between each two. The example in
    google-deepmind/gemma reports 32, 64 and 96."""
    temperature: Positive = 0.7
    """The temperature at which tokens are drawn."""
    early_stopping: bool = True
    """Finish a canvas in one more call, once its mean entropy is low."""
    entropy_threshold: NonNegative = 0.05
    """The mean entropy, in nats, at which a canvas stops early."""


def refuse_compiling(kernels: KernelSettings) -> None:
    if kernels.compile:
        raise SettingError(
            "training.compile",
            "does not apply: each layer is called in more ways than torch.compile keeps.",
        )
