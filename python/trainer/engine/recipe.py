"""The seam between the engine and a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from trainer.compute.world import World
from trainer.config.settings import Settings
from trainer.data.streams import ResumableStream
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.validation import Report, ValidationSchedule
from trainer.errors import UserError
from trainer.io.terminal import WorkLeft
from trainer.models.family import SampleRequest
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.folder import RunFolder

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class SavedRun(Generic[S]):
    """A run as of one of its checkpoints. Reading it needs no process group."""

    folder: RunFolder
    settings: S
    checkpoint: Checkpoint
    ema: bool = False
    # The settings that this command has changed from the run's own, by key.
    changes: Mapping[str, Any] = field(default_factory=dict)

    def weights(self, learner: str) -> Checkpoint:
        if self.ema and not self.settings.training.ema_decay:
            raise UserError(f"{self.folder.path} has no EMA: training.ema_decay was 0.")
        return self.checkpoint.within(learner).within("ema" if self.ema else "weights")

    def check_inputs(self, current: dict[str, str]) -> None:
        """Refuse inputs that are not what the run was trained from, as far as it recorded them."""
        for key, fingerprint in self.checkpoint.within("run").values["inputs"].items():
            if current.get(key, fingerprint) != fingerprint:
                raise UserError(
                    f"{key} now holds other weights, configs or tokens than {self.folder.path} was "
                    "started from. Point it at those, or start afresh in another "
                    "experiment.output_dir."
                )

    def write_scores(self, scores: dict[str, Any]) -> Path:
        """Write scores to this step's own file, which is returned, and perhaps to `eval.json`."""
        own = self.folder.evaluation_of(self.checkpoint.step, self.ema)
        return self.folder.write_scores(own, scores, self.changes)


@dataclass(frozen=True)
class StandaloneModel:
    """A model that is read without a checkpoint: a teacher, an export, or a run's `final`."""

    # A folder or a hub id.
    name: str
    # In place of its own.
    weights: str | None = None


class Stopped(Exception):
    """Raised on every rank at once, when a stage has kept what it can and the run is to stop."""


@dataclass(frozen=True, kw_only=True)
class Stages:
    """What the engine lends a recipe for that work."""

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
    """What is trained, and how. Every rank makes the same calls, unless a method says otherwise."""

    # Only for an entry point that names the class itself, and not a declaration.
    settings_type: ClassVar[type[Settings]]
    # This rank's share of each step's global batch. The engine saves its position.
    stream: ResumableStream
    # When the engine calls `validate`.
    validation_schedule = ValidationSchedule()
    # For steps of unequal cost: the run's remaining FLOPs, given the steps left.
    work_left: WorkLeft | None = None
    # Whether sampling makes only `request.batches()`. If not, the first rank samples alone.
    shares_sampling: ClassVar[bool] = False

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
        """Score the present weights on held-out data."""
        raise NotImplementedError

    def progress_note(self, metrics: Mapping[str, float]) -> str:
        """What the progress bar shows of a logged step."""
        return f"loss {metrics['loss']:.4g}"

    def inputs(self) -> dict[str, str]:
        """Fingerprints, by setting, of files that may move but not change during a run."""
        return {}

    def state(self) -> State:
        """Whatever a resume needs besides the learners and the stream."""
        return State()

    def restore(self, saved: Checkpoint) -> None:
        """Take back what `state` gave, possibly on another world size."""

    def preview(self, stem: Path) -> None:
        """Write samples of the present weights, to `stem` plus a suffix."""

    @classmethod
    @abstractmethod
    def write_final(cls, run: SavedRun[S], folder: Path) -> None:
        """Fill `checkpoints/final`, on the first rank only."""

    @classmethod
    def export(cls, run: SavedRun[S], folder: Path) -> None:
        """Write the weights for use elsewhere."""
        cls.write_final(run, folder)

    @classmethod
    def evaluates_when_finished(cls, settings: S) -> bool:
        return False

    @classmethod
    def evaluate(cls, run: SavedRun[S], world: World) -> dict[str, Any]:
        """The content of `eval.json`."""
        raise UserError(f"The {run.settings.recipe} recipe has no evaluation.")

    @classmethod
    def sample(cls, run: SavedRun[S], request: SampleRequest) -> None:
        raise UserError(f"The {run.settings.recipe} recipe cannot sample.")

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        """Whether `sample_pretrained` can read this model. Only its configs may be there yet."""
        return False

    @classmethod
    def sample_pretrained(
        cls, model: str, arguments: Sequence[str], request: SampleRequest
    ) -> None:
        """Sample a model that stands alone, such as an export. `arguments` are `a.b=value`."""
        raise NotImplementedError

    @classmethod
    def final_model(cls, settings: S, final: Path, ema: bool) -> StandaloneModel:
        """What stands for a run of which only `checkpoints/final` is left."""
        if ema:
            raise UserError(f"--ema needs a step-N checkpoint, and {final.parent} has none.")
        return StandaloneModel(str(final))

    @classmethod
    def export_pretrained(cls, model: StandaloneModel, folder: Path, *arguments: str) -> None:
        """`arguments` are `a.b=value`, and say what the weights do not record."""
        raise UserError(f"{model.name} can be exported only from a run's step-N checkpoint.")

    @classmethod
    def settings_to_evaluate(cls, model: StandaloneModel, arguments: Sequence[str]) -> S:
        """For a model that has no run, and so no config.yaml."""
        raise UserError(f"{model.name} can be evaluated only as a run. Give the run's folder.")

    @classmethod
    def evaluate_pretrained(
        cls, model: StandaloneModel, settings: S, folder: RunFolder, world: World
    ) -> dict[str, Any]:
        """As `evaluate`. What is worth keeping for the next time goes in `folder`."""
        raise UserError(f"{model.name} can be evaluated only from a run's step-N checkpoint.")

    @classmethod
    def workload(cls, settings: S, cluster: Cluster) -> Workload:
        """The sizes of a step, for `plan`."""
        raise UserError(f"The {settings.recipe} recipe cannot be planned.")
