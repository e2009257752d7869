"""Measure each step, and log it to metrics.jsonl, TensorBoard and wandb."""

import dataclasses
import hashlib
import importlib.util
import json
import math
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from trainer.compute.world import World, peak_flops
from trainer.config.settings import Settings
from trainer.errors import UserError, explaining_os_errors
from trainer.io.terminal import log
from trainer.runs.folder import RunFolder
from trainer.runs.results import starting_metrics

# Takes a step, its metrics, and its pictures by title.
Sink = Callable[[int, Mapping[str, float], Mapping[str, Path]], None]


def check_sinks(settings: Settings) -> None:
    if settings.experiment.wandb_project and not importlib.util.find_spec("wandb"):
        raise UserError("experiment.wandb_project needs wandb: pip install wandb")


@contextmanager
def metrics_log(settings: Settings, folder: RunFolder, resumed_step: int) -> Iterator[Sink]:
    with ExitStack() as opened:
        sinks: dict[str, Sink] = {str(folder.metrics): partial(_append_line, folder)}
        if not resumed_step:
            starting_metrics(folder).unlink(missing_ok=True)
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


def _append_line(
    folder: RunFolder, step: int, metrics: Mapping[str, float], _pictures: object
) -> None:
    path = folder.metrics if step else starting_metrics(folder)
    # JSON has no NaN.
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    with path.open("a") as file:
        file.write(json.dumps({"step": step, **finite}) + "\n")


@contextmanager
def _tensorboard(place: Path, resumed_step: int) -> Iterator[Sink]:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from torch.utils.tensorboard import SummaryWriter

    with explaining_os_errors(f"TensorBoard cannot log to {place}"):
        writer: Any = SummaryWriter(str(place), purge_step=resumed_step and resumed_step + 1)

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
            # The id follows the folder, so that a resumed run continues the same charts.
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


class Meter:
    """Collects a step's metrics. Tensors stay on the device unless the step is logged."""

    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._world, self._dtype = world, dtype
        self._values: dict[str, list[torch.Tensor | float]] = defaultdict(list)
        self._settled: dict[str, float] = {}
        self._waiting: list[tuple[torch.Tensor, Callable[[float], None]]] = []
        self._passes = 0
        self.start_window()

    def record(self, name: str, value: torch.Tensor | float) -> None:
        """Record a value, to be logged as the mean over this step's calls and over the ranks."""
        self._values[name].append(value.detach() if isinstance(value, torch.Tensor) else value)

    def set(self, name: str, value: float) -> None:
        """Record a value that is the same on every rank."""
        self._settled[name] = value

    def later(self, value: torch.Tensor, use: Callable[[float], None]) -> None:
        """Call `use(value)` at the next log or save. Reading it now would wait for the device."""
        self._waiting.append((value, use))

    def settle(self) -> None:
        while self._waiting:
            value, use = self._waiting.pop(0)
            use(float(value))

    def count(
        self, *, tokens: int = 0, passes: int = 0, flops: float = 0, data_wait: float = 0
    ) -> None:
        """Add to this rank's work. `flops` excludes recomputation, as MFU does."""
        self._tokens += tokens
        self._passes += passes
        self._flops += flops
        self._data_wait += data_wait

    def start_step(self) -> None:
        self._values.clear()
        self._settled.clear()
        self._passes = 0
        self._steps += 1

    def start_window(self) -> None:
        self._started = time.perf_counter()
        self._steps = self._tokens = 0
        self._flops = self._data_wait = 0.0

    def read(self) -> dict[str, float]:
        """Return this step's values, and the speeds since the last read. All ranks must call it."""
        self.settle()
        means = {name: sum(map(float, seen)) / len(seen) for name, seen in self._values.items()}
        seconds = time.perf_counter() - self._started
        means["mfu"] = self._flops / seconds / peak_flops(self._world.device, self._dtype)
        mine = (means, self._tokens, self._data_wait, _memory_use(self._world.device))
        all_means, tokens, waits, memories = zip(*self._world.gather(mine), strict=True)
        reading = {name: sum(rank[name] for rank in all_means) / len(all_means) for name in means}
        reading |= self._settled | {
            "backbone_passes": self._passes,
            "tokens_per_second": sum(tokens) / seconds,
            "step_seconds": seconds / self._steps,
            "data_wait_seconds": max(waits) / self._steps,
            **{name: max(rank[name] for rank in memories) for name in memories[0]},
        }
        self.start_window()
        return reading


def _memory_use(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return {"peak_memory_gib": resident / 2**30}
    allocator = torch.cuda.memory_stats(device)
    return {
        "peak_memory_gib": allocator["allocated_bytes.all.peak"] / 2**30,
        "reserved_memory_gib": allocator["reserved_bytes.all.peak"] / 2**30,
        "allocator_retries": allocator["num_alloc_retries"],
    }
