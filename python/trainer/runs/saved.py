"""A run as it is saved, and the record of its best steps."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Generic, TypeVar

from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.folder import RunFolder

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class SavedRun(Generic[S]):
    """A run as of one of its checkpoints. Reading it needs no process group."""

    folder: RunFolder
    settings: S
    # None if only `checkpoints/final` is left.
    step_checkpoint: Checkpoint | None
    ema: bool = False
    # The settings that this command has changed from the run's own, by key.
    changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def checkpoint(self) -> Checkpoint:
        if self.step_checkpoint is None:
            raise UserError(
                f"{self.folder.checkpoints} has no step-N checkpoint, which this command reads."
            )
        return self.step_checkpoint

    @property
    def label(self) -> str:
        """The name of these weights in the run's folder, such as `step-000500-ema`."""
        folder = self.step_checkpoint.folder if self.step_checkpoint else self.folder.final
        return folder.name + "-ema" * self.ema

    def weights(self, learner: str) -> Checkpoint:
        if self.ema and not self.settings.training.ema_decay:
            raise UserError(f"{self.folder.path} has no EMA: training.ema_decay was 0.")
        return self.checkpoint.within(learner).within("ema" if self.ema else "weights")

    def check_inputs(self, current: Mapping[str, str]) -> None:
        """Refuse inputs whose fingerprints differ from those that the run recorded."""
        for key, fingerprint in self.checkpoint.within("run").values["inputs"].items():
            if current.get(key, fingerprint) != fingerprint:
                raise UserError(
                    f"{key} now holds other weights, configs or tokens than {self.folder.path} was "
                    "started from. Point it at those, or start afresh in another "
                    "experiment.output_dir."
                )


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A step's held-out score. The run keeps the checkpoint with the lowest `distance`."""

    step: int
    distance: float
    # Names what was measured. Distances on different bases cannot be compared.
    basis: str
    # The distance's standard error. Without one, no step counts as clearly worse.
    error: float | None = None
    # The scores in a sentence.
    headline: str | None = None

    def is_clearly_worse_than(self, other: "Standing") -> bool:
        """Return whether the two distances' error bars, of two errors each, are apart."""
        if self.error is None or other.error is None:
            return False
        return self.distance - 2 * self.error > other.distance + 2 * other.error

    @classmethod
    def best_as_of(cls, checkpoint: Checkpoint) -> "Standing | None":
        recorded = checkpoint.within("run").values.get("best")
        return cls(**recorded) if recorded else None


class BestSteps:
    """A run's best step on each basis that it has been scored on, the current basis last."""

    def __init__(self, standings: Iterable[Standing] = (), worse_in_a_row: int = 0) -> None:
        # How many of the latest standings were clearly worse than the best.
        self.worse_in_a_row = worse_in_a_row
        self._by_basis = {standing.basis: standing for standing in standings}

    @classmethod
    def as_of(cls, checkpoint: Checkpoint, kept: Collection[int]) -> "BestSteps":
        """Read a checkpoint's best steps, less those whose own checkpoints are not `kept`."""
        record = checkpoint.within("run").values
        stored = filter(None, [*record.get("earlier_bests", []), record.get("best")])
        standings = (Standing(**entry) for entry in stored if entry["step"] in kept)
        has_best = bool(record.get("best")) and record["best"]["step"] in kept
        return cls(standings, record["worse_in_a_row"] * has_best)

    @property
    def steps(self) -> set[int]:
        return {standing.step for standing in self._by_basis.values()}

    @property
    def best(self) -> Standing:
        return list(self._by_basis.values())[-1]

    @property
    def has_errors(self) -> bool:
        return any(standing.error is not None for standing in self._by_basis.values())

    def add(self, standing: Standing) -> None:
        best = self._by_basis.pop(standing.basis, standing)
        self._by_basis[standing.basis] = standing if standing.distance < best.distance else best
        self.worse_in_a_row = (self.worse_in_a_row + 1) * standing.is_clearly_worse_than(best)

    def as_stored(self) -> dict[str, Any]:
        stored = [asdict(standing) for standing in self._by_basis.values()]
        return {
            "best": stored[-1] if stored else None,
            "earlier_bests": stored[:-1],
            "worse_in_a_row": self.worse_in_a_row,
        }
