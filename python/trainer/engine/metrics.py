"""Where logged steps go: metrics.jsonl, TensorBoard and wandb."""

import dataclasses
import hashlib
import importlib.util
import json
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainer.config.settings import Settings
from trainer.engine.run_folder import RunFolder
from trainer.errors import UserError
from trainer.terminal import log

Sink = Callable[[int, dict[str, float]], None]


def check_sinks(settings: Settings) -> None:
    if settings.experiment.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("experiment.wandb_project needs wandb: pip install wandb")


@contextmanager
def metrics_log(settings: Settings, folder: RunFolder, resumed_step: int) -> Iterator[Sink]:
    with ExitStack() as opened:
        sinks = {str(folder.metrics): _json_lines(folder)}
        if settings.experiment.tensorboard:
            place = folder.within(settings.experiment.tensorboard_dir)
            sinks["TensorBoard"] = opened.enter_context(_tensorboard(place, resumed_step))
        if settings.experiment.wandb_project:
            sinks["wandb"] = opened.enter_context(_wandb(settings, folder))

        def write(step: int, metrics: dict[str, float]) -> None:
            for name, sink in sinks.items():
                try:
                    sink(step, metrics)
                except OSError as error:  # A lost line is no reason to lose the run.
                    log.warning(f"Step {step} was not logged to {name}: {error.strerror}.")

        yield write


def _json_lines(folder: RunFolder) -> Sink:
    def write(step: int, metrics: dict[str, float]) -> None:
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with folder.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    return write


@contextmanager
def _tensorboard(place: Path, resumed_step: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    try:
        writer = SummaryWriter(str(place), purge_step=resumed_step + 1)
    except OSError as error:
        raise UserError(f"TensorBoard cannot log to {place}: {error.strerror}.") from None

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    try:
        yield write
    finally:
        try:
            writer.close()
        except OSError as error:  # Its thread keeps a failed write's error, and raises it again.
            log.warning(f"TensorBoard's log is incomplete: {error.strerror}.")


@contextmanager
def _wandb(settings: Settings, folder: RunFolder) -> Iterator[Sink]:
    import wandb

    def start(**options: Any) -> Any:
        return wandb.init(
            project=settings.experiment.wandb_project,
            name=settings.experiment.name,
            # One id a folder, so that a resumed run continues the same charts.
            id=hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:16],
            resume="allow",
            dir=folder.path,
            config=dataclasses.asdict(settings),
            **options,
        )

    try:
        try:
            run = start()
        except wandb.errors.UsageError as error:  # Not being logged in is no reason not to train.
            log.warning(f"wandb logs offline, for `wandb sync` to upload later: {error}")
            run = start(mode="offline")
    except wandb.Error as error:
        raise UserError(f"wandb could not start: {error}") from None
    with run:
        # wandb's own step may never go back, and a resume does.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
