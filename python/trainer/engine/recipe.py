"""The interface between the engine and a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from trainer.compute.world import World
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.validation import Report, ValidationSchedule
from trainer.errors import UserError
from trainer.io.terminal import WorkLeft, log
from trainer.models.family import Model
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.folder import RunFolder
from trainer.runs.saved import SavedRun

S = TypeVar("S", bound=Settings)


class ResumableStream(Protocol):
    """An endless iterator that can save its position, as tokenstream's streams can."""

    def __iter__(self) -> Any: ...
    def __next__(self) -> Any: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(
        self, state: Mapping[str, Any], *, allow_changed_data: bool = False
    ) -> None: ...


class Stopped(Exception):
    """Raised on every rank at once, when a stage has kept what it can and the run is to stop."""


@dataclass(frozen=True, kw_only=True)
class Stages:
    """The engine's services for work before the first step, such as making a run's data."""

    world: World
    folder: RunFolder
    # Whether the run itself has a checkpoint, so that all of its stages were once finished.
    is_resumed: bool
    # Whether this start continues an earlier one, even from within a stage.
    is_begun: bool
    # Records the settings and sets an earlier run aside, unless this one is resumed. The leader
    # calls it after a stage's last refusal and before its first write.
    prepare_folder: Callable[[], None]
    # Raises `Stopped` after a signal or at the time limit. All ranks must call it together.
    stop_if_asked: Callable[[], None]
    # Trains or resumes another run on the same ranks, given its recipe and settings, and perhaps
    # the `WorkLeft` of this one.
    train: Callable[..., object]
    # Trains a miniature of this run and throws it away, given its settings and the bytes of disk
    # that the real run needs.
    rehearse: Callable[[Settings, int], None]


class Recipe(ABC, Generic[S]):
    """One kind of training. Every rank makes the same calls, unless a method says otherwise."""

    # This rank's share of each step's global batch. The engine saves its position.
    stream: ResumableStream
    # Fingerprints, by setting, of files that may move but not change during a run.
    inputs: Mapping[str, str] = {}
    # When the engine calls `validate`.
    validation_schedule = ValidationSchedule()
    # Whether it calls `evaluate` on the finished run.
    evaluates_at_end = False
    # For steps of unequal cost: the run's remaining FLOPs, given the steps left.
    work_left: WorkLeft | None = None

    @abstractmethod
    def __init__(self, settings: S, world: World) -> None:
        """Check every setting and path, and open the stream. The ranks are not connected yet."""

    def run_stages(self, stages: Stages) -> None:
        """Make, or continue making, what `build` needs. This is called at every start."""

    @abstractmethod
    def build(self, engine: Engine) -> None:
        """Place the networks and add their learners."""

    def next_batch(self, stream: Iterator[Any]) -> Any:
        """Take all of a step's data, and check its rows, without waiting for other ranks.

        After an error here, on any rank, the steps so far are saved. After one in `update` they
        cannot be, since some weights may have changed.
        """
        return next(stream)

    @abstractmethod
    def update(self, completed: int, batch: Any) -> None:
        """Train on what `next_batch` gave, and record at least `loss` on the engine's meter."""

    def validate(self, step: int) -> Report:
        """Score the weights in training on held-out data."""
        raise NotImplementedError

    def retry(self, best: int, failed: int) -> Mapping[str, object]:
        """Return the settings to change when a run goes back from step `failed` to step `best`."""
        return {}

    def progress_note(self, metrics: Mapping[str, float]) -> str:
        """Return what the progress bar shows of a logged step."""
        return f"loss {metrics['loss']:.4g}"

    def state(self) -> State:
        """Return whatever a resume needs besides the learners and the stream."""
        return State()

    def restore(self, saved: Checkpoint) -> None:
        """Take back what `state` gave, possibly on another number of ranks."""

    def preview(self, stem: Path) -> None:
        """Write samples of the weights in training, to `stem` plus a suffix."""

    @classmethod
    @abstractmethod
    def model(cls, run: SavedRun[S]) -> Model:
        """Return the model that a saved run has trained, for sampling and export."""

    @classmethod
    def write_final(cls, run: SavedRun[S], folder: Path) -> None:
        """Fill `checkpoints/final`. Only the first rank calls this."""
        cls.model(run).export(folder)

    @classmethod
    def evaluate(cls, run: SavedRun[S], world: World) -> dict[str, Any]:
        """Score a saved run, and return the content of `eval.json`."""
        raise UserError(f"The {run.settings.recipe} recipe has no evaluation.")

    @classmethod
    def workload(cls, settings: S, cluster: Cluster) -> Workload:
        """Return the sizes of a step, for `plan` and the memory budget."""
        raise UserError(f"The {settings.recipe} recipe cannot be planned.")


def score_run(recipe: type[Recipe[Any]], run: SavedRun[Any], world: World) -> Path:
    """Evaluate a saved run, write its scores, and return their file.

    A run with both `evaluation.data` and a holdout is scored on each, unless this command has
    named other data.
    """

    def write(scores: dict[str, Any]) -> Path:
        return world.on_leader(lambda: run.folder.write_scores(run.label, scores, run.changes))

    scores, values = recipe.evaluate(run, world), schema.flatten(run.settings)
    written = write(scores)  # Now, in case the held-out rows can no longer be found.
    has_both = values.get("evaluation.data") and values.get("evaluation.holdout")
    if has_both and "evaluation.data" not in run.changes:
        log.info("Those scores are on evaluation.data. The next are on evaluation.holdout.")
        settings = schema.changed(run.settings, {"evaluation.data": None})
        held_out = recipe.evaluate(replace(run, settings=settings), world)
        write(scores | {"holdout": held_out.get("holdout", held_out)})
    return written
