"""The scores of a student's samples, beside those of its teacher's."""

import math
from dataclasses import asdict, dataclass

from trainer.io.terminal import print_table
from trainer.models.ursa.scoring.scores import gap_closed, share

_TITLES = {
    "frechet": "Fréchet",
    "variance": "variance",
    "motion": "motion",
    "code_entropy": "code entropy",
    "frame_kept": "frame kept",
    "frame_frechet": "frame Fréchet",
    "frame_consistency": "consistency",
    "prompt_match": "match",
    "flawless": "flawless",
}


@dataclass(frozen=True, kw_only=True)
class Scores:
    """The scores of one set of samples. None is one that does not apply."""

    # To a second set from the many-step teacher, whose own distance is thus the noise.
    frechet: float
    variance: float
    motion: float | None
    code_entropy: float | None = None
    # For image-to-video: the share of the given frame's codes.
    frame_kept: float | None = None
    # On the features that an image model gives the decoded frames.
    frame_frechet: float | None = None
    frame_consistency: float | None = None
    # Shares of the samples, where there is a judge.
    prompt_match: float | None = None
    flawless: float | None = None

    def measured(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    teacher: Scores
    teacher_at_one_step: Scores
    student: Scores
    student_steps: int

    @property
    def gap_closed(self) -> float:
        sides = (self.student, self.teacher_at_one_step, self.teacher)
        return gap_closed(*(scores.frechet for scores in sides))

    def kept(self) -> dict[str, float]:
        """Return the student's variance and motion, as shares of the teacher's."""
        ours, theirs = self.student.measured(), self.teacher.measured()
        return {
            name: share(ours[name], theirs[name]) for name in ("variance", "motion") if name in ours
        }

    def headline(self) -> str:
        if math.isnan(self.gap_closed):  # The teacher is no worse at one step, on these samples.
            return f"Fréchet distance {self.student.frechet:.4g}"
        return f"{self.gap_closed:.0%} of the gap closed"

    def summary(self) -> str:
        kept = " and ".join(
            f"{value:.0%} of the teacher's {name}" for name, value in self.kept().items()
        )
        return f"{self.headline()}, with {kept}."

    def metrics(self) -> dict[str, float]:
        return {
            **self.student.measured(),
            "gap_closed": self.gap_closed,
            **{f"{name}_kept": value for name, value in self.kept().items()},
            **{f"teacher_{name}": value for name, value in self.teacher.measured().items()},
        }

    def by_score(self) -> dict[str, dict[str, float]]:
        """Return the scores as `eval.json` has them: by name, and then by sampler."""
        student = (
            "student_1_step" if self.student_steps == 1 else f"student_{self.student_steps}_steps"
        )
        samplers = {
            "teacher_many_steps": self.teacher.measured(),
            "teacher_1_step": self.teacher_at_one_step.measured(),
            student: self.student.measured(),
        }
        return {
            score: {sampler: scores[score] for sampler, scores in samplers.items()}
            for score in samplers[student]
        }

    def print(self) -> None:
        columns = self.by_score()
        print_table(
            ["", *(_TITLES[score] for score in columns)],
            (
                [sampler, *(f"{column[sampler]:.4g}" for column in columns.values())]
                for sampler in columns["frechet"]
            ),
        )
