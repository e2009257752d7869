"""A whole recipe: predict each byte of a caption from the few before it.

This file is what the command line knows of it. It imports no torch, so that help is quick.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from trainer import api


@dataclass(frozen=True, kw_only=True)
class OwnSettings:
    data: api.DataSource
    """Any text, CSV, JSON Lines or parquet file of captions."""
    batch_size_per_gpu: api.Count = 16
    """Captions per micro-batch."""
    # A resume may not change what is Fixed.
    width: api.Fixed[api.Count] = 64
    """Of the network."""


@dataclass(frozen=True, kw_only=True)
class NextByteSettings(api.Settings):
    next_byte: OwnSettings
    optimizer: api.OptimizerSettings
    lr_scheduler: api.ScheduleSettings
    dataloader: api.LoaderSettings


def write_captions(
    output: Annotated[Path, Option(help="A new file.")] = Path("data/captions.txt"),
) -> None:
    """Write a few captions, for the next_byte recipe."""
    if output.exists():
        raise api.UserError(f"{output} exists. Choose another --output.")
    pairs = itertools.product(("red", "grey", "green"), ("kite", "boat", "house"))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("".join(f"a {colour} {thing}\n" for colour, thing in pairs))


RECIPE = api.Declaration(
    recipe="next_byte.recipe:NextByte",
    settings=NextByteSettings,
    data_commands={"captions": write_captions},
    made_by={"data/captions.txt": "captions"},
)
