"""Saving all of a run, and taking it back only under settings that continue it faithfully."""

import dataclasses
import json
from functools import partial
from typing import Any

import tokenstream
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.checkpoint_format import Checkpoint, State
from trainer.engine.engine import Engine
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.validation import Standing
from trainer.errors import UserError
from trainer.terminal import log

_START_AFRESH = "or start afresh in another experiment.output_dir"


def capture(
    settings: Settings,
    engine: Engine,
    recipe: Recipe[Any],
    position: dict[str, Any],
    best: Standing | None,
) -> dict[str, State]:
    run = {
        "settings": schema.flatten(settings),
        "inputs": recipe.inputs(),
        "world_size": engine.world.size,
        "best": best and dataclasses.asdict(best),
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


def check_and_seek(run: SavedRun[Any], recipe: Recipe[Any], world_size: int) -> None:
    """Refuse a resume that would corrupt the run, before any model loads; then seek the data."""
    saved, settings = run.checkpoint, run.settings
    record = saved.within("run").values
    refuse_changes_to_fixed_settings(run)
    if saved.step > settings.training.max_train_steps:
        raise UserError(
            f"{saved.folder} is past training.max_train_steps="
            f"{settings.training.max_train_steps}. Raise that, {_START_AFRESH}."
        )
    run.check_inputs(recipe.inputs())
    try:
        recipe.stream.load_state_dict(saved.within("stream").values)
    except tokenstream.Error as error:
        raise UserError(
            f"{saved.folder} cannot be resumed: {error}\nPut the data back, {_START_AFRESH}."
        ) from None

    log.info(f"Resuming from {saved.folder}")
    for key, change in _changes(run).items():
        if not key.startswith("experiment."):
            log.warning(f"{change}.")
    for name in ("save_optimizer_state", "save_scheduler_state"):
        if not record["settings"].get(f"experiment.{name}", True):
            log.warning(f"This resume is inexact: the checkpoint was written with {name} off.")
    if record["world_size"] != world_size:
        log.warning(
            f"The run had {record['world_size']} ranks and now has {world_size}. The global "
            "batch changes with them, unless the batch size or accumulation makes up for it."
        )


def refuse_changes_to_fixed_settings(run: SavedRun[Any]) -> None:
    fixed = schema.fixed_keys(type(run.settings))
    if refused := [change for key, change in _changes(run).items() if key in fixed]:
        raise UserError(
            f"{run.checkpoint.folder} was made with other settings: {'; '.join(refused)}. "
            f"Put that back, {_START_AFRESH}."
        )


def restore(saved: Checkpoint, engine: Engine, recipe: Recipe[Any]) -> None:
    for name, learner in engine.learners.items():
        engine.world.each(partial(learner.restore, saved.within(name)))
    recipe.restore(saved.within("recipe"))


def _changes(run: SavedRun[Any]) -> dict[str, str]:
    """By key, in words. A setting that is newer than the checkpoint had its default."""
    then = schema.recorded(type(run.settings), run.checkpoint.within("run").values["settings"])
    then, now = json.loads(json.dumps([then, schema.flatten(run.settings)]))
    return {
        key: f"{key} was {json.dumps(then[key])} and is now {json.dumps(value)}"
        for key, value in now.items()
        if then.get(key, value) != value
    }
