"""The `export` command."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from trainer.commands.open_model import (
    Best,
    Choice,
    Ema,
    ModelName,
    OtherWeights,
    Overrides,
    Step,
    find_run,
    open_model,
    run_settings,
)
from trainer.errors import UserError
from trainer.io.files import new_folder, require_unused
from trainer.io.terminal import log
from trainer.models.card import write_export


def export(
    model: ModelName,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(help="A new folder. Default: RUN/export/STEP.")] = None,
    step: Step = None,
    best: Best = None,
    ema: Ema = False,
    weights: OtherWeights = None,
) -> None:
    """Write a run's best step, or --weights, in the layout that the model's library loads."""
    choice = Choice(step, best, ema, weights, overrides or [])
    if overrides and "=" not in overrides[0]:
        raise UserError(f"Give the folder to write as --output {overrides[0]}.")
    if folder := find_run(model):
        run_settings(folder, choice.overrides)
    elif idle := [word for word in choice.overrides if word.startswith("training.")]:
        raise UserError(f"{idle[0]} does not apply to exporting a model without its run.")
    with ExitStack() as held:
        opened, run = open_model(model, choice, held)
        if not (run or "weights" in opened.options):
            raise UserError(f"{model} is a whole model already. Only a run of it can be exported.")
        if run and not output:
            output = run.folder.path / "export" / run.label
        if not output:
            raise UserError(
                f"{model} is not a run's folder, so say where to write it: --output DIR."
            )
        require_unused(output)
        with new_folder(output.resolve()) as draft:
            write_export(opened, draft, run)
    log.info(f"Wrote {output}")
