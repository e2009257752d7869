"""Where logged steps go: metrics.jsonl, TensorBoard and wandb."""

import dataclasses
import hashlib
import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.runs.folder import RunFolder

# Takes a step, its metrics, and its pictures by title.
Sink = Callable[[int, Mapping[str, float], Mapping[str, Path]], None]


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

        def write(step: int, metrics: Mapping[str, float], pictures: Mapping[str, Path]) -> None:
            for name, sink in sinks.items():
                try:
                    sink(step, metrics, pictures)
                except OSError as error:  # A lost line is no reason to lose the run.
                    log.warning(f"Step {step} was not logged to {name}: {error.strerror}.")

        yield write


def _json_lines(folder: RunFolder) -> Sink:
    def write(step: int, metrics: Mapping[str, float], pictures: Mapping[str, Path]) -> None:
        if not step:  # Readers count on every line being an update's, with its loss.
            return
        # JSON has no NaN.
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with folder.metrics.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    return write


@contextmanager
def _tensorboard(place: Path, resumed_step: int) -> Iterator[Sink]:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    try:
        writer: Any = SummaryWriter(str(place), purge_step=resumed_step and resumed_step + 1)
    except OSError as error:
        raise UserError(f"TensorBoard cannot log to {place}: {error.strerror}.") from None

    def write(step: int, metrics: Mapping[str, float], pictures: Mapping[str, Path]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        for title, path in pictures.items():
            # TensorBoard plays a GIF as it is. `add_video` would need moviepy to make one.
            with Image.open(path) as picture:
                image = {"width": picture.width, "height": picture.height}
            entry = {"tag": title, "image": {**image, "encoded_image_string": path.read_bytes()}}
            writer.file_writer.add_summary(Summary(value=[entry]), step)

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

    def write(step: int, metrics: Mapping[str, float], pictures: Mapping[str, Path]) -> None:
        media = {
            title: wandb.Video(str(path), format="gif")
            if path.suffix == ".gif"
            else wandb.Image(str(path))
            for title, path in pictures.items()
        }
        run.log({"step": step, **metrics, **media})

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
        yield write
