"""Scores on held-out data while a run trains. A recipe says when and how to take them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from trainer.runs.checkpoint_format import Checkpoint


@dataclass(frozen=True, kw_only=True)
class ValidationSchedule:
    # Steps between validations. Zero is none.
    every: int = 0
    at_start: bool = False
    at_resume: bool = False
    at_end: bool = False

    @classmethod
    def throughout(cls, every: int) -> "ValidationSchedule":
        """With both ends of the run, unless `every` is zero."""
        return cls(every=every, at_start=every > 0, at_end=every > 0)

    def ranking_the_last(self, total: int) -> "ValidationSchedule":
        """Add the last step if earlier ones are scored, since it may be better than them all."""
        return replace(self, at_end=0 < self.every < total)

    def count(self, total: int) -> int:
        """In a run of so many steps that is never resumed."""
        steps = {*range(0, total, self.every or total), total} - {0}
        return self.is_due_before(0) + sum(self.is_due_after(step, total) for step in steps)

    def is_due_before(self, completed: int) -> bool:
        """Whether a process that starts after so many steps validates first."""
        return self.at_resume if completed else self.at_start

    def is_due_after(self, step: int, total: int) -> bool:
        return (self.every > 0 and step % self.every == 0) or (self.at_end and step == total)


@dataclass(frozen=True, kw_only=True)
class Standing:
    """How good a step is. The run keeps the checkpoint of its lowest `distance`."""

    step: int
    distance: float
    # Names what was measured. Distances on different bases cannot be compared.
    basis: str

    @classmethod
    def best_as_of(cls, checkpoint: Checkpoint) -> "Standing | None":
        recorded = checkpoint.within("run").values.get("best")
        return cls(**recorded) if recorded else None


class BestSteps:
    """A run's best step on each basis that it has been scored on, the current basis last."""

    def __init__(self, standings: Iterable[Standing] = ()) -> None:
        self._by_basis = {standing.basis: standing for standing in standings}

    @classmethod
    def as_of(cls, checkpoint: Checkpoint, kept: Collection[int]) -> "BestSteps":
        """A run that goes back may return to a time whose best steps are no longer `kept`."""
        record = checkpoint.within("run").values
        stored = filter(None, [*record.get("earlier_bests", []), record.get("best")])
        return cls(Standing(**entry) for entry in stored if entry["step"] in kept)

    @property
    def steps(self) -> set[int]:
        return {standing.step for standing in self._by_basis.values()}

    def add(self, standing: Standing) -> None:
        best = self._by_basis.pop(standing.basis, standing)
        self._by_basis[standing.basis] = standing if standing.distance < best.distance else best

    def as_stored(self) -> dict[str, Any]:
        stored = [asdict(standing) for standing in self._by_basis.values()]
        return {"best": stored[-1] if stored else None, "earlier_bests": stored[:-1]}


@dataclass(frozen=True, kw_only=True)
class Report:
    metrics: Mapping[str, float]
    # PNG or GIF files for the charts, by title. Only the first rank's count.
    pictures: Mapping[str, Path] = field(default_factory=dict)
    standing: Standing | None = None
