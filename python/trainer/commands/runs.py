"""Commands that work on a run after, or beside, its training."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.commands.advice import advising
from trainer.config.load import parse_overrides, read_request
from trainer.config.settings import Settings
from trainer.engine import resume
from trainer.engine.checkpoints import find_checkpoint
from trainer.engine.placement import attention_of
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.run_folder import RunFolder
from trainer.engine.validation import Standing
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.io.files import new_folder, require_unused
from trainer.recipes import load_recipe
from trainer.terminal import log

_FOR_TRAINING = ("experiment.", "optimizer", "lr_scheduler.", "training.max_", "training.gradient_")


@dataclass(frozen=True)
class Choice:
    """Which of a run's weights to use. By default, those of its newest checkpoint."""

    step: int | None = None
    best: bool = False
    ema: bool = False

    def __post_init__(self) -> None:
        if self.step and self.best:
            raise UserError("Give --step or --best, not both.")


def _read_settings(path: Path, overrides: Sequence[str]) -> tuple[type[Recipe[Any]], Settings]:
    config = RunFolder(path).config
    if not config.is_file():
        is_checkpoint = path.parent.name == "checkpoints"
        run = path.parent.parent if is_checkpoint else "the run's experiment.output_dir"
        raise UserError(f"{path} is not a run's folder: it has no {config.name}. Give {run}.")
    return load_recipe(read_request(config, overrides))


def open_run(
    path: Path, overrides: Sequence[str], choice: Choice, world: World | None = None
) -> tuple[type[Recipe[Any]], SavedRun[Any]]:
    """The ranks of a connected `world` share the work of verifying the checkpoint."""
    folder = RunFolder(path)
    recipe, settings = _read_settings(path, overrides)
    world = world or World()
    checkpoint = find_checkpoint(folder.checkpoints, choice.step, world)
    if checkpoint is None:
        raise UserError(f"{folder.checkpoints} has no step-N checkpoint, which this command reads.")
    if choice.best:
        if not (best := Standing.best_as_of(checkpoint)):
            raise UserError(
                f"{path} has no best step. Only some recipes keep one, given evaluation.every."
            )
        checkpoint = find_checkpoint(folder.checkpoints, best.step, world) or checkpoint
    run = SavedRun(folder, settings, checkpoint, choice.ema)
    resume.refuse_changes_to_fixed_settings(run)
    log.info(f"Using {checkpoint.folder}")
    if idle := [key for key in parse_overrides(overrides) if key.startswith(_FOR_TRAINING)]:
        log.warning(f"These have no effect outside training: {', '.join(idle)}.")
    elif overrides:
        log.info("The given settings apply to this command. The weights stay as they were trained.")
    return recipe, run


def evaluate_run(path: Path, overrides: Sequence[str], choice: Choice) -> None:
    _, settings = _read_settings(path, overrides)
    world = World.from_environment(settings.training.device)
    with (
        advising(settings),
        attention_of(settings.training, world.device),
        world.connected(settings.parallel.timeout, even_alone=bool(settings.parallel.cpu_offload)),
    ):
        recipe, run = open_run(path, overrides, choice, world)
        scores = recipe.evaluate(run, world)
        written = world.on_leader(lambda: run.write_scores(scores))
    log.info(f"Wrote {written}, and a copy in {run.folder.evaluation}")


def export_run(path: Path, overrides: Sequence[str], choice: Choice, output: Path | None) -> None:
    if overrides and "=" not in overrides[0]:
        raise UserError(f"Give the folder to write as --output {overrides[0]}.")
    recipe, run = open_run(path, overrides, choice)
    output = output or path / "export" / (run.checkpoint.folder.name + "-ema" * choice.ema)
    require_unused(output)
    with new_folder(output.resolve()) as draft:
        recipe.export(run, draft)
    log.info(f"Wrote {output}")
