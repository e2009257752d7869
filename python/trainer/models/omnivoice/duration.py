"""How many frames a text takes to say. The sampler must know beforehand."""

import unicodedata

from trainer.models.omnivoice.sampler import Reference

# Without a reference: about 14 Latin letters per second, at 25 frames per second.
_USUAL_FRAMES_PER_LETTER = 25 / 14
_SHORT = 50


def estimate_frames(text: str, reference: Reference | None) -> int:
    pace = _USUAL_FRAMES_PER_LETTER
    if reference and (letters := _letters(reference.text)):
        pace = reference.codes.shape[1] / letters
    estimate = pace * _letters(text)
    # Short phrases are spoken more slowly.
    return max(1, int(_SHORT * (estimate / _SHORT) ** (1 / 3) if estimate < _SHORT else estimate))


def _letters(text: str) -> float:
    """The time that a text takes, in Latin letters."""
    return sum(map(_weight, text))


def _weight(character: str) -> float:
    if character.isspace():
        return 0.2
    kind = unicodedata.category(character)[0]
    if kind == "L":
        return 3.0 if unicodedata.east_asian_width(character) == "W" else 1.0
    return {"N": 3.5, "P": 0.5, "S": 0.5}.get(kind, 0.0)
