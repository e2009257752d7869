"""What a recipe adds to a report: galleries of clips, pictures, sounds or texts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from trainer.config.settings import Device, Settings


class Row(NamedTuple):
    caption: str
    # The files in each column.
    cells: Sequence[Sequence[Path]]


@dataclass(frozen=True, kw_only=True)
class Gallery:
    title: str
    note: str = ""
    columns: Sequence[str] = ()
    # A gallery has either rows, or rows for each of several steps, among which a slider chooses.
    rows: Sequence[Row] = ()
    by_step: Mapping[int, Sequence[Row]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class GalleryRequest:
    """The options of `report` for samples that are stored as codes, and must be decoded."""

    # How many to decode from each source.
    count: int
    device: Device
    # The model to decode with, if the user named one.
    model: str | None
    # The settings of the report's runs.
    runs: Sequence[Settings]
    # Given a key for a file's content, its suffix and a function that writes it, return its path.
    # The function is not called if the report has the file already.
    cached: Callable[[object, str, Callable[[Path], None]], Path]


def spread(count: int, most: int) -> list[int]:
    """Return up to `most` evenly spaced indexes below `count`, with the first and the last."""
    if count <= most:
        return list(range(count))
    return [number * (count - 1) // max(most - 1, 1) for number in range(most)]
