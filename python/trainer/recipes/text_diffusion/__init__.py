"""Supervised fine-tuning of DiffusionGemma on prompts and responses."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer.recipes.declaration import Declaration
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings


# Each command imports what it needs when it runs, so that help is quick.
def convert_pubmedqa(
    ori_pqal: Annotated[str, Argument(help="PubMedQA's ori_pqal.json, or that as .gz.")],
    test_ids: Annotated[str, Argument(help="PubMedQA's test_ground_truth.json.")],
    output: Annotated[Path, Option(help="The folder for the two files.")],
) -> None:
    """Convert PubMedQA to pubmedqa_train.jsonl and pubmedqa_test.jsonl."""
    from trainer.recipes.text_diffusion.pubmedqa import convert

    convert(ori_pqal, test_ids, output)


def qa_tiny(output: Annotated[Path, Option(help="A new folder.")] = Path("data/qa-tiny")) -> None:
    """Write a toy question-answer task and a tiny model, for config=text_diffusion_tiny."""
    from trainer.recipes.text_diffusion.tiny import write_task

    write_task(output)


RECIPE = Declaration(
    recipe="trainer.recipes.text_diffusion.recipe:TextDiffusion",
    settings=TextDiffusionSettings,
    data_commands={"pubmedqa": convert_pubmedqa, "qa-tiny": qa_tiny},
    made_by={"data/pubmedqa": "pubmedqa", "data/qa-tiny": "qa-tiny"},
)
