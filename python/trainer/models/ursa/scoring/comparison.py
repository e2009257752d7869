"""The scores of a student's samples beside its teacher's, as metrics, a table and a headline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from trainer.io.terminal import print_table
from trainer.models.ursa.scoring.scores import gap_closed, share

# By name. `NAME_error` is the standard error of NAME.
Scores = Mapping[str, float]

_TITLES = {"frechet": "Fréchet", "frame_frechet": "frame Fréchet"}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    teacher: Scores
    teacher_at_one_step: Scores
    student: Scores
    student_steps: int

    @property
    def gap_closed(self) -> float:
        sides = (self.student, self.teacher_at_one_step, self.teacher)
        return gap_closed(*(scores["frechet"] for scores in sides))

    def extended(self, teacher: Scores, teacher_at_one_step: Scores, student: Scores) -> Self:
        """Return this comparison with further scores for each set."""
        return replace(
            self,
            teacher={**self.teacher, **teacher},
            teacher_at_one_step={**self.teacher_at_one_step, **teacher_at_one_step},
            student={**self.student, **student},
        )

    def kept(self) -> dict[str, float]:
        """Return the student's variance and motion, as shares of the teacher's."""
        ours, theirs = self.student, self.teacher
        return {n: share(ours[n], theirs[n]) for n in ("variance", "motion") if n in ours}

    def kept_in_words(self) -> str:
        return " and ".join(f"{v:.0%} of the teacher's {name}" for name, v in self.kept().items())

    def metrics(self) -> dict[str, float]:
        return {
            **self.student,
            "gap_closed": self.gap_closed,
            **{f"{name}_kept": value for name, value in self.kept().items()},
            **{f"teacher_{name}": value for name, value in self.teacher.items()},
        }

    def by_score(self) -> dict[str, dict[str, float | None]]:
        """Return the scores as `eval.json` has them: by name, and then by set."""
        sets = {name: storable(scores) for name, scores in self._sets().items()}
        return {score: {name: sets[name][score] for name in sets} for score in self.student}

    def print(self) -> None:
        sets = self._sets()
        print_table(
            ["", *sets],
            (
                [title_of(score), *(shown(scores, score) for scores in sets.values())]
                for score in self.student
                if not score.endswith("_error")
            ),
        )

    def _sets(self) -> dict[str, Scores]:
        return {
            "teacher_many_steps": self.teacher,
            "teacher_1_step": self.teacher_at_one_step,
            f"student_{self.student_steps}_step{'s' * (self.student_steps > 1)}": self.student,
        }


def storable(scores: Scores) -> dict[str, float | None]:
    """Replace NaN, which JSON lacks, by null."""
    return {name: None if math.isnan(value) else value for name, value in scores.items()}


def title_of(score: str) -> str:
    return _TITLES.get(score, score.replace("_", " "))


def shown(scores: Scores, name: str) -> str:
    """Format a score, with its standard error if it has one."""
    error = scores.get(f"{name}_error", math.nan)
    return f"{scores[name]:.4g}" if math.isnan(error) else f"{scores[name]:.3f} ± {error:.3f}"
