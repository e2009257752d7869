"""Commands that work on a run after, or beside, its training."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from trainer.config.load import read_request
from trainer.config.settings import Settings
from trainer.engine import resume
from trainer.engine.checkpoints import find_checkpoint
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.run_folder import RunFolder
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.files import new_folder, require_unused, write_json
from trainer.recipes import load_recipe
from trainer.terminal import log


def _read_settings(path: Path, overrides: Sequence[str]) -> tuple[type[Recipe[Any]], Settings]:
    config = RunFolder(path).config
    if not config.is_file():
        is_checkpoint = path.parent.name == "checkpoints"
        run = path.parent.parent if is_checkpoint else "the run's experiment.output_dir"
        raise UserError(f"{path} is not a run's folder: it has no {config.name}. Give {run}.")
    return load_recipe(read_request(config, overrides))


def open_run(
    path: Path, overrides: Sequence[str], step: int | None, ema: bool, world: World | None = None
) -> tuple[type[Recipe[Any]], SavedRun[Any]]:
    """The ranks of a connected `world` share the work of verifying the checkpoint."""
    folder = RunFolder(path)
    recipe, settings = _read_settings(path, overrides)
    checkpoint = find_checkpoint(folder.checkpoints, step, world or World())
    if checkpoint is None:
        raise UserError(f"{folder.checkpoints} has no step-N checkpoint, which this command reads.")
    run = SavedRun(folder, settings, checkpoint, ema)
    resume.refuse_changes_to_fixed_settings(run)
    log.info(f"Using {checkpoint.folder}")
    return recipe, run


def evaluate_run(path: Path, overrides: Sequence[str], step: int | None, ema: bool) -> None:
    _, settings = _read_settings(path, overrides)
    world = World.from_environment(settings.training.device)
    with world.connected(timedelta(minutes=settings.parallel.timeout_minutes)):
        recipe, run = open_run(path, overrides, step, ema, world)
        scores = recipe.evaluate(run, world)
        world.on_leader(lambda: write_json(run.folder.evaluation, scores))
    log.info(f"Wrote {run.folder.evaluation}")


def export_run(
    path: Path, overrides: Sequence[str], step: int | None, ema: bool, output: Path | None
) -> None:
    if overrides and "=" not in overrides[0]:
        raise UserError(f"Give the folder to write as --output {overrides[0]}.")
    recipe, run = open_run(path, overrides, step, ema)
    output = output or path / "export" / (run.checkpoint.folder.name + "-ema" * ema)
    require_unused(output)
    with new_folder(output.resolve()) as draft:
        recipe.export(run, draft)
    log.info(f"Wrote {output}")
