"""The `eval` command."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from trainer.commands.advice import advising, advising_on_machine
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
    open_run,
    run_settings,
)
from trainer.config.load import parse_overrides
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes import declaration_of
from trainer.runs.folder import RunFolder

_LESS_MEMORY = "Lower the evaluation's batch size, or use larger GPUs."


def evaluate(
    model: ModelName,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(help="A folder for scores, if there is no run.")] = None,
    step: Step = None,
    best: Best = None,
    ema: Ema = False,
    weights: OtherWeights = None,
) -> None:
    """Score a run's newest step, or a model. With --gpus N, the GPUs share the work.

    A run's scores go to evaluations/, and a copy to eval.json. Scores with changed settings get a
    file of their own, and never replace the run's.
    """
    choice = Choice(step, bool(best), ema, weights, overrides or [])
    if not (folder := find_run(model)):
        written = _evaluate_model(model, choice, output)
    elif output:
        raise UserError(f"--output does not apply to a run: its scores go to {model}.")
    else:
        written = _evaluate_run(folder, choice, run_settings(folder, choice.overrides))
    log.info(f"Wrote {written}")


def _evaluate_model(name: str, choice: Choice, output: Path | None) -> Path:
    if output is None or RunFolder(output).config.exists():
        raise UserError(
            f"{name} is not a run's folder, so give --output DIR, a folder for its scores that is "
            "no run's either."
        )
    with ExitStack() as held, advising_on_machine(_LESS_MEMORY):
        model = open_model(name, replace(choice, overrides=()), held).model
        return model.evaluate(parse_overrides(choice.overrides), output)


def _evaluate_run(folder: RunFolder, choice: Choice, settings: Settings) -> Path:
    from trainer.compute.placement import attention_of
    from trainer.compute.world import World
    from trainer.engine.recipe import score_run

    world, parallel = World.for_run(settings.training), settings.parallel
    with (
        ExitStack() as held,
        advising(settings, _LESS_MEMORY),
        attention_of(settings.training, world.device),
        world.connected(parallel.timeout, even_alone=bool(parallel.cpu_offload)),
    ):
        run = open_run(folder, choice, held, world)
        return score_run(declaration_of(settings.recipe).load(), run, world)
