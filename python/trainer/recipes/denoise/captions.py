"""How URSA's training varies a caption each time that it is used."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from trainer.draws import Draws
from trainer.models.ursa.prompts import motion_prefix

_FIRST_SENTENCE = re.compile(r"(.*?[.!?])\s")


class Caption(NamedTuple):
    full: str
    short: str | None = None
    motion_score: float | None = None

    def shortened(self) -> str:
        """Its short form, or else its first sentence if that ends on the first line."""
        sentence = _FIRST_SENTENCE.match(self.full)
        return self.short or (sentence[1] if sentence else self.full)


def draw_prompts(
    captions: Sequence[Caption], draws: Draws, *, short: float, motion: float, dropout: float
) -> list[str]:
    """Shorten, put the motion score first, and empty: each with its own probability.

    Upstream's are 0.5, 0.6 and 0.1.
    """
    prompts = []
    for caption, is_short, has_motion, is_dropped in zip(
        captions,
        draws.chance("short caption", short),
        draws.chance("motion prefix", motion),
        draws.chance("prompt dropout", dropout),
        strict=True,
    ):
        score = caption.motion_score
        # A column of numbers has NaN in its gaps.
        has_score = score is not None and not math.isnan(score)
        prefix = motion_prefix(score if has_motion and has_score else None)
        text = caption.shortened() if is_short else caption.full
        prompts.append("" if is_dropped else prefix + text)
    return prompts
