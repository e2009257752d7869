"""Opening the model that a command names: a run's step or `final`, an export, or a hub id."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Argument, Option

from trainer.config import schema
from trainer.config.load import parse_overrides, read_request
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.io.terminal import log
from trainer.models.family import Model, family_of
from trainer.recipes import declaration_of, load_settings
from trainer.runs.folder import RunFolder, hold, kept_steps

if TYPE_CHECKING:
    from trainer.compute.world import World
    from trainer.runs.checkpoint_format import Checkpoint
    from trainer.runs.saved import SavedRun

_FOR_TRAINING = ("experiment.", "optimizer", "lr_scheduler.", "training.max_", "training.gradient_")
_FOR_THE_MACHINE = ("parallel.", "training.device", "training.compile", "training.attention")
_FOR_BARE_WEIGHTS = "For bare weights, name the model that they came from, and add --weights FILE."

ModelName = Annotated[str, Argument(help="A run, or a model's folder or hub id.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings to change, as a.b=value.")]
Step = Annotated[int | None, Option(min=0, help="Use this step's checkpoint.")]
Best = Annotated[
    bool | None,
    Option(
        "--best/--last", help="Use the step that scored best, or the newest.", show_default=False
    ),
]
Ema = Annotated[bool, Option("--ema", help="Use the moving average of the weights.")]
OtherWeights = Annotated[
    str | None, Option(help="Weights, such as a student.pt, to put in the model.")
]


@dataclass(frozen=True)
class Choice:
    """The weights to use, and the settings. By default, a run's best step if it has one."""

    step: int | None = None
    # False is the newest.
    best: bool | None = None
    ema: bool = False
    # For a model without a run, in place of its own.
    weights: str | None = None
    # As `a.b=value`.
    overrides: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.step is not None and self.best:
            raise UserError("Give --step or --best, not both.")


class SavedModel(NamedTuple):
    model: Model
    # The run that trained it, if the command named one.
    run: "SavedRun[Any] | None" = None


def open_model(
    name: str, choice: Choice, held: ExitStack | None = None, world: "World | None" = None
) -> SavedModel:
    """Open a run at the chosen weights, or a model by its folder or hub id.

    No run removes the checkpoint until `held` closes. The ranks of `world` share its verification.
    """
    if folder := find_run(name):
        if choice.best is None and Path(name).expanduser() == folder.final:
            choice = replace(choice, best=False)
        run = open_run(folder, choice, held, world)
        return SavedModel(_model_of(run, choice), run)
    parent = Path(name).expanduser().resolve().parent
    if held is not None and parent.name.startswith("step-"):  # A checkpoint's own export.
        hold(parent, held)
    if not (family := family_of(locate_model(name, only=["*config.json"]))):
        raise UserError(
            f"{name} is not a run's folder, which has a config.yaml, nor a whole model of a known "
            f"kind. Give the experiment.output_dir of a run. {_FOR_BARE_WEIGHTS}"
        )
    if choice.step is not None or choice.best or choice.ema:
        raise UserError(f"--best, --step and --ema apply to a run's folder, which {name} is not.")
    if choice.weights and "weights" not in family.options:
        raise UserError(f"--weights does not apply to {family.makes}.")
    return SavedModel(family.open(name, parse_overrides(choice.overrides), choice.weights))


def find_run(name: str) -> RunFolder | None:
    """Return the run that a name stands for, or None if it can only be a model."""
    path = Path(name).expanduser()
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        raise UserError(f"Give the run's folder, {path.parent.parent}, and choose with --step N.")
    if name.startswith("config=") and not path.exists():
        raise UserError(f"{name} names settings, not a run. Give the run's experiment.output_dir.")
    if path.is_file():
        raise UserError(f"{name} is a file. {_FOR_BARE_WEIGHTS}")
    if (run := RunFolder(path)).is_run:
        return run
    # A `final` of bare weights, such as an adapter's, needs its run to find their model.
    run = RunFolder(path.parent.parent)
    return run if path == run.final and run.is_run and not family_of(path) else None


def run_settings(folder: RunFolder, overrides: Sequence[str] = ()) -> Settings:
    """Read a run's settings. This imports no torch, so a mistake is reported quickly."""
    return load_settings(read_request(folder.config, overrides), is_saved=True)


def open_run(
    folder: RunFolder, choice: Choice, held: ExitStack | None, world: "World | None"
) -> "SavedRun[Any]":
    """Open a run at the chosen weights and with the given settings, but not yet its model."""
    from trainer.engine.resume import refuse_changes_to_fixed_settings
    from trainer.runs.saved import SavedRun

    if choice.weights:
        raise UserError(
            f"--weights applies to a model, and {folder.path} is a run, which has its own."
        )
    checkpoint = _chosen_checkpoint(folder, choice, held, world)
    settings, own = run_settings(folder, choice.overrides), schema.flatten(run_settings(folder))
    changes = {key: value for key, value in schema.flatten(settings).items() if value != own[key]}
    ignored = (*_FOR_TRAINING, *_FOR_THE_MACHINE)
    scored = {key: value for key, value in changes.items() if not key.startswith(ignored)}
    run = SavedRun(folder, settings, checkpoint, choice.ema, scored)
    if checkpoint:
        refuse_changes_to_fixed_settings(run)
    elif fixed := min(changes.keys() & schema.fixed_keys(type(settings)), default=None):
        raise UserError(f"{folder.path} was trained with {fixed}={own[fixed]}. Put that back.")

    log.info(
        f"Using {checkpoint.folder if checkpoint else folder.final}{', averaged' * choice.ema}"
    )
    given = parse_overrides(choice.overrides).keys() - {"experiment.allow_changed_data"}
    if idle := sorted(key for key in given if key.startswith(_FOR_TRAINING)):
        log.warning(f"These have no effect outside training: {', '.join(idle)}.")
    elif choice.overrides and checkpoint:
        log.info("The given settings apply to this command. The weights stay as they were trained.")
    return run


def _chosen_checkpoint(
    folder: RunFolder, choice: Choice, held: ExitStack | None, world: "World | None"
) -> "Checkpoint | None":
    """Open and verify the chosen checkpoint. Return None if only `final` is left."""
    from trainer.compute.world import World
    from trainer.runs.checkpoints import find_checkpoint, newest_record

    step, world = choice.step, world or World()
    if step is None and choice.best is not False:
        record, kept = world.on_leader(
            lambda: (newest_record(folder.checkpoints) or {}, kept_steps(folder.checkpoints))
        )
        if (best := record.get("best")) and (best["step"] in kept or choice.best):
            step = best["step"]
            other = f" For the newest, step {max(kept)}, give --last." * (step != max(kept))
            log.info(f"Step {step} scored best.{other}")
        elif best:
            log.warning(f"Step {best['step']} scored best, but its checkpoint is gone.")
        elif choice.best and record:
            raise UserError(
                f"{folder.path} has no best step. A run keeps one if evaluation.every is set."
            )
    checkpoint = find_checkpoint(folder.checkpoints, step, world, held)
    if checkpoint is None and (choice.best or not folder.final.is_dir()):
        raise UserError(f"{folder.checkpoints} has no step-N checkpoint, which this command reads.")
    return checkpoint


def _model_of(run: "SavedRun[Any]", choice: Choice) -> Model:
    """Ask the run's recipe for its model, unless all that is left is a whole model in `final`."""
    final, training = run.folder.final, run.settings.training
    if run.step_checkpoint or not (family := family_of(final)):
        return declaration_of(run.settings.recipe).load().model(run)
    if run.ema:
        raise UserError(f"--ema needs a step-N checkpoint, and {final.parent} has none.")
    model = family.open(str(final), parse_overrides(choice.overrides), None)
    model.kernels = replace(model.kernels, attention=training.attention, compile=training.compile)
    return model
