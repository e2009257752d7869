"""How URSA's training varies a caption each time that it is used."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenstream
from trainer.compute.draws import Draws
from trainer.data.rows import blaming
from trainer.models.ursa.prompts import split_motion, with_motion
from trainer.recipes.ursa.denoise.settings import ObjectiveSettings
from trainer.recipes.ursa.survey import read_motion_score

_FIRST_SENTENCE = re.compile(r"(.*?[.!?])\s")


class Caption(NamedTuple):
    full: str
    short: str | None = None
    motion_score: float | None = None

    def shortened(self) -> str:
        """Return the short form, or else its first sentence if that ends on the first line."""
        sentence = _FIRST_SENTENCE.match(self.full)
        return self.short or (sentence[1] if sentence else self.full)

    def prompt(self, is_short: bool = False, has_motion: bool = True) -> str:
        """Return the text, after the motion score that it brings or else that of its row."""
        text = self.shortened() if is_short else self.full
        if not has_motion:
            return split_motion(text)[1]
        own = split_motion(self.full)[0]
        return own + split_motion(text)[1] if own else with_motion(text, self.motion_score)


def read_caption(
    own: ObjectiveSettings, stream: tokenstream.Stream, batch: tokenstream.Batch, row: int
) -> Caption:
    """Read a row's caption, with its short form and motion score if it has them."""
    short = score = None
    with blaming(stream, batch.row_ids[row]):
        if column := own.short_caption_column:
            cell = batch.columns[column][row]
            if isinstance(cell, str):
                short = cell if cell.strip() else None
            elif cell is not None and cell == cell:  # A column of numbers has NaN in its gaps.
                raise ValueError(
                    f"`{column}`, the denoise.short_caption_column, is {cell}, not text"
                )
        if column := own.motion_column:
            score = read_motion_score(batch.columns[column].item(row), column)
    return Caption(batch.text[row], short, own.motion_score if score is None else score)


def draw_prompts(
    captions: Sequence[Caption], draws: Draws, *, short: float, motion: float, dropout: float
) -> list[str]:
    """Shorten, put the motion score first, and empty: each with its own probability.

    URSA's are 0.5, 0.6 and 0.1.
    """
    choices = zip(
        captions,
        draws.chance("short caption", short),
        draws.chance("motion prefix", motion),
        draws.chance("prompt dropout", dropout),
        strict=True,
    )
    return [
        "" if is_dropped else caption.prompt(is_short, has_motion)
        for caption, is_short, has_motion, is_dropped in choices
    ]
