"""The `data` commands. Each imports what it needs when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

from typer import Option


def digits(output: Annotated[Path, Option(help="A new folder.")] = Path("data/digits")) -> None:
    """Write the demo's digits and an untrained model, for config=demo_teacher."""
    from trainer.recipes.ursa.toys.digits import write_training_files

    write_training_files(output)


def shapes(output: Annotated[Path, Option(help="A new folder.")] = Path("data/shapes")) -> None:
    """Draw the video demo's clips and an untrained model, for config=video_demo_teacher."""
    from trainer.recipes.ursa.toys.shapes import write_training_files

    write_training_files(output)
