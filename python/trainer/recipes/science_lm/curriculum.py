"""Which sources each step draws from."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.recipes.science_lm.groups import Stage

_USUAL_MIXTURES = {
    "foundation": {"general": 0.6, "science": 0.3, "reasoning": 0.1},
    "domain": {"general": 0.2, "science": 0.6, "reasoning": 0.1, "papers": 0.1},
    "reasoning": {"general": 0.1, "science": 0.25, "reasoning": 0.55, "papers": 0.1},
    "integration": {"general": 0.15, "science": 0.3, "reasoning": 0.25, "papers": 0.3},
}


@dataclass(frozen=True)
class Phase:
    """A stage, laid over a run and its sources."""

    number: int
    name: str
    #: Zero-based.
    steps: range
    #: Above zero, and summing to one.
    shares: dict[str, float]

    def __str__(self) -> str:
        shares = ", ".join(f"{share:.0%} {name}" for name, share in self.shares.items())
        return (
            f"Stage {self.name}, steps {self.steps.start + 1:,} to {self.steps.stop:,}: {shares}."
        )


class Curriculum:
    def __init__(self, stages: Sequence[Stage], sources: Collection[str], steps: int) -> None:
        ordered = sorted(stages, key=lambda stage: stage.start)
        edges = [0, *(_first_step(stage.start, steps) for stage in ordered[1:]), steps]
        self._phases = [
            Phase(number, stage.name, range(*edges[number : number + 2]), _shares(stage, sources))
            for number, stage in enumerate(ordered)
        ]
        for name in sources:
            if not any(name in phase.shares for phase in self._phases):
                raise UserError(
                    f"train_files: no stage draws from {name}. Give the stages a mixture that "
                    f"names it, or call it one of {', '.join(_USUAL_MIXTURES['domain'])}."
                )
        for phase in self._phases:
            if not phase.steps:
                log.warning(f"Stage {phase.name} is too short to get one of {steps:,} steps.")

    def at(self, step: int) -> Phase:
        """Prefetching looks past the end of the run, where the last stage goes on."""
        return next((phase for phase in self._phases if step in phase.steps), self._phases[-1])


def _first_step(start: float, steps: int) -> int:
    # Rounded first, since 0.07 × 100 is a little above 7.
    return math.ceil(round(start * steps, 6))


def _shares(stage: Stage, sources: Collection[str]) -> dict[str, float]:
    if stage.mixture:
        weights = stage.mixture
        if unknown := [name for name in weights if name not in sources]:
            raise UserError(
                f"curriculum_stages: {stage.name} draws from {unknown[0]}, which is not among "
                f"the sources of train_files ({', '.join(sources)})."
            )
    elif len(sources) == 1:
        weights = dict.fromkeys(sources, 1.0)
    else:
        usual = _USUAL_MIXTURES.get(stage.name, {})
        weights = {name: share for name, share in usual.items() if name in sources}
        if not weights:
            raise UserError(
                f"curriculum_stages: {stage.name} needs a mixture, which gives shares to the "
                f"sources of train_files ({', '.join(sources)})."
            )
        if absent := [name for name in usual if name not in sources]:
            log.warning(f"Stage {stage.name} does without {', '.join(absent)}: no such source.")
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in sorted(weights.items()) if weight}
