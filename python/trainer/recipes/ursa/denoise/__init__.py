"""URSA's own training objective, on grids of codes from parquet."""

from pathlib import Path
from typing import Annotated

from typer import Option

from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.encode import encode


def digits(output: Annotated[Path, Option(help="A new folder.")] = Path("data/digits")) -> None:
    """Write the demo's digits and an untrained model, for config=demo_teacher."""
    from trainer.recipes.ursa.toys.digits import write_training_files

    write_training_files(output)


def shapes(output: Annotated[Path, Option(help="A new folder.")] = Path("data/shapes")) -> None:
    """Draw the video demo's clips and an untrained model, for config=video_demo_teacher."""
    from trainer.recipes.ursa.toys.shapes import write_training_files

    write_training_files(output)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.denoise.recipe:Denoise",
    settings=DenoiseSettings,
    defaults=DenoiseSettings.prompt_defaults,
    data_commands={"digits": digits, "shapes": shapes, "encode": encode},
    parallel_commands=["encode"],
    made_by={"data/digits": "digits", "data/shapes": "shapes"},
    data_gallery="trainer.recipes.ursa.galleries:of_encoded_folder",
)
