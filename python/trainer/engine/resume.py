"""Saving all of a run, and taking it back only under settings that continue it faithfully."""

import json
import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tokenstream
from trainer.compute.world import World
from trainer.config import schema
from trainer.config.files import read_mapping
from trainer.config.settings import Settings
from trainer.engine.engine import Engine
from trainer.engine.recipe import Recipe
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.checkpoints import newest_record
from trainer.runs.folder import RunFolder, saved_steps
from trainer.runs.saved import BestSteps, SavedRun

_BESIDE_THE_COURSE = ("experiment.", "parallel.", "training.", "evaluation.", "loader.", "batch")
_SPLITTING = "training.split_special_tokens"
_OWN_FOLDERS = {
    "experiment.checkpoint_dir": "checkpoints",
    "experiment.tensorboard_dir": "tensorboard",
}
_START_AFRESH = "or start afresh in another experiment.output_dir"


def capture(
    settings: Settings,
    engine: Engine,
    recipe: Recipe[Any],
    position: dict[str, Any],
    best: BestSteps,
) -> dict[str, State]:
    run = {
        "settings": schema.flatten(settings),
        "inputs": dict(recipe.inputs),
        "world_size": engine.world.size,
        **best.as_stored(),
    }
    experiment = settings.experiment
    kept = {
        "optimizer": experiment.save_optimizer_state,
        "schedule": experiment.save_scheduler_state,
    }
    return {
        "run": State(values=run),
        "stream": State(values=position),
        "recipe": recipe.state(),
        **{name: learner.state(**kept) for name, learner in engine.learners.items()},
    }


def step_to_resume(settings: Settings, checkpoints: Path) -> int:
    """Return `experiment.resume_iter`, or 0 for the newest if the run has gone back there already.

    It goes back again only to train differently, such as at another learning rate.
    """
    step = settings.experiment.resume_iter
    record = newest_record(checkpoints) if step else None
    if not (record and record["settings"].get("experiment.resume_iter") == step):
        return step
    values = schema.flatten(settings)
    if any(_sets_the_course(key, values[key]) for key in _changes(record, settings)):
        return step
    log.info(f"The run has gone back to step {step} already, and continues from where it got to.")
    return 0


def check_and_seek(run: SavedRun[Any], recipe: Recipe[Any]) -> None:
    """Refuse a resume that would corrupt the run, before any model loads; then seek the data."""
    saved, settings = run.checkpoint, run.settings
    record = saved.within("run").values
    refuse_changes_to_fixed_settings(run)
    if saved.step > settings.training.max_train_steps:
        raise UserError(
            f"{saved.folder} is past training.max_train_steps="
            f"{settings.training.max_train_steps}. Raise that, {_START_AFRESH}."
        )
    run.check_inputs(recipe.inputs)
    try:
        recipe.stream.load_state_dict(
            saved.within("stream").values, allow_changed_data=settings.experiment.allow_changed_data
        )
    except tokenstream.Error as error:
        remedy = f"Put the data back, {_START_AFRESH}."
        if error.option == "allow_changed_data":
            remedy = f"If you have mended it, give experiment.allow_changed_data=true. {remedy}"
        raise UserError(f"{saved.folder} cannot be resumed: {error}\n{remedy}") from None

    log.info(f"Resuming from {saved.folder}")
    for key, change in _changes(record, settings).items():
        if not key.startswith("experiment."):
            log.warning(f"{change}.")
    for name in ("save_optimizer_state", "save_scheduler_state"):
        if not record["settings"].get(f"experiment.{name}", True):
            log.warning(f"This resume is inexact: the checkpoint was written with {name} off.")


def refuse_changes_to_fixed_settings(run: SavedRun[Any]) -> None:
    fixed = schema.fixed_keys(type(run.settings))
    changes = _changes(run.checkpoint.within("run").values, run.settings)
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise UserError(
            f"{run.checkpoint.folder} was made with other settings: {'; '.join(refused)}. "
            f"Put that back, {_START_AFRESH}."
        )


def restore(saved: Checkpoint, engine: Engine, recipe: Recipe[Any]) -> None:
    for name, learner in engine.learners.items():
        engine.world.each(partial(learner.restore, saved.within(name)))
    recipe.restore(saved.within("recipe"))


def way_back(
    folder: RunFolder, step: int, steps: BestSteps, changes: Mapping[str, object], world: World
) -> str:
    """Say that a run has got worse, and give the command that goes back to its best step."""
    best, path = steps.best, folder.path
    # No run resumes from step 0, so a new one starts beside this.
    settings = {
        "config": folder.config,
        "experiment.output_dir": path if best.step else f"{path.resolve()}-retry",
        **({} if best.step else _OWN_FOLDERS),
        "experiment.resume": "true",
        "experiment.resume_iter": best.step,
        **changes,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    if world.size > world.ranks_per_node:
        command = f"Give your launcher or job script these settings: {shlex.join(words)}"
    else:
        gpus = ["--gpus", str(world.size)] * (world.size > 1)
        command = shlex.join(["python", "-m", "trainer", *gpus, *words])
    return (
        f"The run has stopped at step {step}, since its last {steps.worse_in_a_row} evaluations "
        f"were clearly worse than that of step {best.step}. `sample` and `export` take that step. "
        f"To go back to it with a lower rate:\n{command}\n"
        "To go on instead, give evaluation.patience=0 experiment.resume=true."
    )


def _sets_the_course(key: str, value: object) -> bool:
    """Tell a rate, a loss weight or the like from a path, a switch or a matter of the machine."""
    is_numeric = isinstance(value, int | float | tuple) and not isinstance(value, bool)
    return is_numeric and not any(word in key for word in _BESIDE_THE_COURSE)


def _changes(record: dict[str, Any], settings: Settings) -> dict[str, str]:
    """Describe each setting that differs from a checkpoint's. A newer one had its default."""
    then = schema.flat_defaults(type(settings)) | record["settings"]
    then, now = json.loads(json.dumps([then, schema.flatten(settings)]))
    return {
        key: f"{key} was {json.dumps(then[key])} and is now {json.dumps(value)}"
        for key, value in now.items()
        if then.get(key, value) != value
    }


def with_settled_splitting(settings: Settings) -> Settings:
    """Decide a null `training.split_special_tokens`: true, or whatever the run began with."""
    if settings.training.split_special_tokens is not None:
        return settings
    folder = RunFolder(settings.experiment.folder)
    return schema.changed(
        settings, {_SPLITTING: not settings.experiment.resume or _recorded(folder)}
    )


def _recorded(folder: RunFolder) -> bool | None:
    """Read the run's own value, from config.yaml first: stages come before any checkpoint."""
    checkpoints = list(saved_steps(folder.checkpoints).values())
    if not checkpoints:
        folder.refuse_foreign_files()
    if folder.config.is_file():
        return read_mapping(folder.config).get("training", {}).get("split_special_tokens")
    if checkpoints:
        return Checkpoint.open(checkpoints[0]).within("run").values["settings"].get(_SPLITTING)
    return True
