"""When a run is scored on held-out data, and what a recipe reports of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer.runs.saved import Standing


@dataclass(frozen=True, kw_only=True)
class ValidationSchedule:
    """The steps at which the engine calls a recipe's `validate`."""

    # Steps between validations. Zero is none.
    every: int = 0
    at_start: bool = False
    at_resume: bool = False
    at_end: bool = False
    # Whether step 0 may be the best, which takes a checkpoint of it.
    ranks_start: bool = False
    # The run stops after so many validations in a row that are clearly worse than the best.
    patience: int = 0

    @classmethod
    def throughout(cls, every: int) -> "ValidationSchedule":
        """Validate every so many steps and at both ends of the run. Zero is never."""
        return cls(every=every, at_start=every > 0, at_end=every > 0)

    def ranking_the_last(self, total: int) -> "ValidationSchedule":
        """Also validate the last step if earlier ones are, so that it can be the best."""
        return replace(self, at_end=0 < self.every < total)

    def count(self, total: int) -> int:
        """Count the validations in an uninterrupted run of `total` steps."""
        steps = {*range(0, total, self.every or total), total} - {0}
        return self.is_due_before(0) + sum(self.is_due_after(step, total) for step in steps)

    def is_due_before(self, completed: int) -> bool:
        """Return whether a process that starts after `completed` steps validates first."""
        return self.at_resume if completed else self.at_start

    def is_due_after(self, step: int, total: int) -> bool:
        return (self.every > 0 and step % self.every == 0) or (self.at_end and step == total)


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of one validation. The engine logs each name under the prefix `eval/`."""

    metrics: Mapping[str, float]
    # PNG or GIF files for the charts, by title. Only the first rank's count.
    pictures: Mapping[str, Path] = field(default_factory=dict)
    standing: Standing | None = None
