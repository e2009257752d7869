"""URSA's own training objective, on grids of codes from parquet."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.encode import encode


def garments(
    source: Annotated[Path, Argument(help="The folder with Fashion-MNIST's train-*-ubyte.gz.")],
    output: Annotated[Path, Option(help="A new folder.")] = Path("data/garments"),
) -> None:
    """Write the demo's clips and an untrained model, for config=video_demo_teacher."""
    from trainer.recipes.ursa.toys.garments import write_training_files

    write_training_files(source, output)


def shapes(output: Annotated[Path, Option(help="A new folder.")] = Path("data/shapes")) -> None:
    """Draw moving shapes and an untrained model, for config=shapes_teacher."""
    from trainer.recipes.ursa.toys.shapes import write_training_files

    write_training_files(output)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.denoise.recipe:Denoise",
    settings=DenoiseSettings,
    defaults=DenoiseSettings.prompt_defaults,
    data_commands={"garments": garments, "shapes": shapes, "encode": encode},
    parallel_commands=["encode"],
    made_by={"data/garments": "garments FASHION_MNIST_FOLDER", "data/shapes": "shapes"},
    data_gallery="trainer.recipes.ursa.galleries:of_encoded_folder",
)
