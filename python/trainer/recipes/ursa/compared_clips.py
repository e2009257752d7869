"""The clips that a validation has compared, stored with their prompts for a browser to play.

Each step has a folder, `samples/versus-teacher-N/`, with a file for each clip and a `clips.json`.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.errors import UserError
from trainer.io.files import new_folder
from trainer.io.media import FPS, Clip, write_clip
from trainer.io.terminal import log
from trainer.recipes.gallery import Row
from trainer.runs import migrations

_RECORD = "clips.json"
# Not MP4, so that training runs on a machine without PyAV.
PLAYABLE_SUFFIX = ".webp"
# WebP halves the resolution of colour, which would smear a smaller clip.
_LEAST_HEIGHT = 128


def write_playable(path: Path, clip: Clip) -> None:
    """Write a clip. A small one is enlarged, and a short one slowed down to last a second."""
    zoom = max(1, _LEAST_HEIGHT // clip.shape[1])
    write_clip(path, clip.repeat(zoom, axis=1).repeat(zoom, axis=2), fps=min(len(clip), FPS))


def write_compared(
    folder: Path, panels: Mapping[str, NDArray[np.uint8]], prompts: Sequence[str]
) -> None:
    """Write titled grids of clips, [rows, samples, *clip], whose rows are the first prompts'."""
    rows, samples = next(iter(panels.values())).shape[:2]
    names = [
        [[f"{title}-{row}-{n}{PLAYABLE_SUFFIX}" for n in range(samples)] for title in panels]
        for row in range(rows)
    ]
    with new_folder(folder) as draft:
        for row, cells in enumerate(names):
            for clips, cell in zip(panels.values(), cells, strict=True):
                for clip, name in zip(clips[row], cell, strict=True):
                    write_playable(draft / name, clip)
        record = {"columns": list(panels), "prompts": list(prompts[:rows]), "files": names}
        migrations.COMPARED_CLIPS.write(draft / _RECORD, record)


def read_compared(samples: Path) -> tuple[list[str], dict[int, list[Row]]]:
    """Return the titles of the columns, and each step's rows. Warn of a step that is damaged."""
    columns, steps = [], {}
    for path in sorted(samples.glob(f"versus-teacher-*/{_RECORD}")):
        if not (step := re.fullmatch(r"versus-teacher-(\d+)", path.parent.name)):
            continue
        try:
            record = migrations.COMPARED_CLIPS.read(path)
            rows = [
                Row(prompt, [[path.with_name(name) for name in cell] for cell in cells])
                for prompt, cells in zip(record["prompts"], record["files"], strict=True)
            ]
            columns, steps[int(step[1])] = record["columns"], rows
        except UserError as error:
            log.warning(f"{error} Its clips are left out.")
        except (KeyError, TypeError, ValueError):
            log.warning(f"{path} is damaged. Its clips are left out.")
    return columns, steps
