"""Finding the weights that a command names: a run's, or those of a model that stands alone."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.compute.world import World
from trainer.config import schema
from trainer.config.load import parse_overrides, read_request
from trainer.config.settings import Settings
from trainer.engine import resume
from trainer.engine.recipe import Recipe, SavedRun, StandaloneModel
from trainer.engine.validation import Standing
from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.io.terminal import log
from trainer.recipes import load_recipe, recipe_that_recognises
from trainer.runs.checkpoints import find_checkpoint, hold, saved_steps
from trainer.runs.folder import RunFolder

_FOR_TRAINING = ("experiment.", "optimizer", "lr_scheduler.", "training.max_", "training.gradient_")
_FOR_THE_MACHINE = ("parallel.", "training.device", "training.compile", "training.attention")
_FOR_BARE_WEIGHTS = "For bare weights, name the model that they came from, and add --weights FILE."


@dataclass(frozen=True)
class Choice:
    """Which of a run's weights to use. By default, those of its newest checkpoint."""

    step: int | None = None
    best: bool = False
    ema: bool = False
    # For a model without a run, in place of its own.
    weights: str | None = None

    def __post_init__(self) -> None:
        if self.step and self.best:
            raise UserError("Give --step or --best, not both.")


@dataclass(frozen=True)
class Standalone:
    """A model without step checkpoints, and the recipe that can read it."""

    recipe: type[Recipe[Any]]
    model: StandaloneModel
    # The command's settings that are still to be applied.
    arguments: Sequence[str]
    # The run, if this is its `final`.
    run: RunFolder | None = None


def find_model(
    name: str | Path, overrides: Sequence[str], choice: Choice, held: ExitStack
) -> Path | Standalone:
    """The folder of a run that `open_run` can read, or else a model that stands alone."""
    path = Path(name).expanduser()
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        raise UserError(f"Give the run's folder, {path.parent.parent}, and choose with --step N.")
    if str(name).startswith("config=") and not path.exists():
        raise UserError(f"{name} names settings, not a run. Give the run's experiment.output_dir.")
    if path.is_file():
        raise UserError(f"{name} is a file. {_FOR_BARE_WEIGHTS}")
    if path.resolve().parent.name.startswith("step-"):  # A checkpoint's own export.
        hold(path.resolve().parent, held)
    run = RunFolder(path)
    # Some pipelines have a config.yaml of their own.
    if not run.config.is_file() or (path / "transformer").is_dir():
        if owner := _owner(str(name)):
            if choice != Choice(weights=choice.weights):
                raise UserError(
                    f"--best, --step and --ema apply to a run's folder, which {name} is not."
                )
            return Standalone(owner, StandaloneModel(str(name), choice.weights), overrides)
        # Bare weights, such as an adapter's, need their run to find the model that they belong to.
        run = RunFolder(path.parent.parent)
        if path != run.final or not run.config.is_file():
            raise UserError(
                f"{path} is not a run's folder, which has a config.yaml, nor a whole model of a "
                f"known kind. Give the experiment.output_dir of a run. {_FOR_BARE_WEIGHTS}"
            )
    if choice.weights:
        raise UserError(f"--weights applies to a model, and {name} is a run, which has its own.")
    if saved_steps(run.checkpoints) or not run.final.is_dir():
        return run.path
    return _final_of(run, overrides, choice)


def _owner(model: str) -> type[Recipe[Any]] | None:
    return recipe_that_recognises(locate_model(model, only=["*config.json"]))


def _final_of(run: RunFolder, overrides: Sequence[str], choice: Choice) -> Standalone:
    problem = f"{run.checkpoints} has no step-N checkpoint"
    if choice.step or choice.best:
        raise UserError(f"{problem} for --step or --best to choose, only {run.final.name}.")
    recipe, settings = read_settings(run.path, overrides)
    then, now = schema.flatten(read_settings(run.path, [])[1]), schema.flatten(settings)
    for key in schema.fixed_keys(type(settings)):
        if then.get(key) != now.get(key):
            raise UserError(f"{run.path} was trained with {key}={then.get(key)}. Put that back.")
    model = recipe.final_model(settings, run.final, choice.ema)
    if not (owner := _owner(model.name)):
        raise UserError(f"{problem}, and {model.name} is not a whole model.")
    log.info(f"Using {model.weights or model.name}")
    # Bare weights have used the settings up, to find their base.
    return Standalone(owner, model, [] if model.weights else overrides, run)


def read_settings(path: Path, overrides: Sequence[str]) -> tuple[type[Recipe[Any]], Settings]:
    config = RunFolder(path).config
    if not config.is_file():
        raise UserError(f"{path} is not a run's folder: it has no {config.name}.")
    return load_recipe(read_request(config, overrides), is_saved=True)


def changed_settings(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Return the settings that `overrides` change in a run, of those that can change a score."""
    if not overrides:
        return {}
    own, now = (schema.flatten(read_settings(path, given)[1]) for given in ([], overrides))
    return {
        key: value
        for key, value in now.items()
        if value != own[key] and not key.startswith((*_FOR_TRAINING, *_FOR_THE_MACHINE))
    }


def open_run(
    path: Path,
    overrides: Sequence[str],
    choice: Choice,
    held: ExitStack | None = None,
    world: World | None = None,
) -> tuple[type[Recipe[Any]], SavedRun[Any]]:
    """Open a run at the chosen checkpoint, which stays in place until `held` closes.

    The ranks of a connected `world` share the work of verifying it.
    """
    folder = RunFolder(path)
    recipe, settings = read_settings(path, overrides)
    world = world or World()
    checkpoint = find_checkpoint(folder.checkpoints, choice.step, world, held)
    if checkpoint is None:
        raise UserError(f"{folder.checkpoints} has no step-N checkpoint, which this command reads.")
    if choice.best:
        if not (best := Standing.best_as_of(checkpoint)):
            raise UserError(f"{path} has no best step. A run keeps one if evaluation.every is set.")
        checkpoint = find_checkpoint(folder.checkpoints, best.step, world, held) or checkpoint
    run = SavedRun(folder, settings, checkpoint, choice.ema, changed_settings(path, overrides))
    resume.refuse_changes_to_fixed_settings(run)
    log.info(f"Using {checkpoint.folder}")
    given = parse_overrides(overrides).keys() - {"experiment.allow_changed_data"}
    if idle := sorted(key for key in given if key.startswith(_FOR_TRAINING)):
        log.warning(f"These have no effect outside training: {', '.join(idle)}.")
    elif overrides:
        log.info("The given settings apply to this command. The weights stay as they were trained.")
    return recipe, run
