"""The teacher at a ladder of step counts, as the yardstick for a student."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.models.ursa.scoring.distance import Distance, Estimate

_RESAMPLES = 1000
# A distance is clearly above zero at so many standard errors.
CLEAR = 2


def rungs(steps: int) -> list[int]:
    """Return the step counts below `steps` at which the teacher is scored: the powers of two."""
    return [2**n for n in range((steps - 1).bit_length())] or [1]


class Equivalence(NamedTuple):
    """The number of steps at which the teacher is as good as a student."""

    steps: float
    # A 95% interval.
    low: float
    high: float
    # The part of the distance on which the student is worst, and which thus decides.
    score: str


@dataclass(frozen=True)
class Ladder:
    # By rising steps. The last is the teacher's full number.
    distances: Mapping[int, Distance]

    def equivalence(self, student: Distance) -> Equivalence | None:
        """Place a student on the ladder. Return None if no score tells the rungs apart."""
        first, own = next(iter(self.distances.values())).estimates(), student.estimates()
        # On any other part, all rungs are alike, and the student's place would be left to chance.
        telling = [
            _is_clear(first[part]) or _is_clear(own[part], CLEAR + 1) for part in student.parts
        ]
        if not any(telling):
            return None
        weights = _bootstrap(student.prompts)
        shares, is_silent = student.shares(weights), ~torch.tensor(telling)[:, None]
        # A student at or below 0 may stand on any rung that is at 0 too: these are the two ends.
        least, most = (
            self._crossings(each, weights).masked_fill(is_silent, torch.inf)
            for each in (shares.clamp(min=1e-12), shares)
        )
        value, part = float(least[:, 0].min()), list(student.parts)[int(least[:, 0].argmin())]
        low, high = float(least.amin(0).quantile(0.025)), float(most.amin(0).quantile(0.975))
        return Equivalence(value, min(low, value), max(high, value), part)

    def enough_steps(self) -> int:
        """Return the fewest steps from which on no part of the distance is clearly above zero."""
        *fewer, enough = self.distances
        for steps in reversed(fewer):
            if any(map(_is_clear, self.distances[steps].estimates().values())):
                break
            enough = steps
        return enough

    def _crossings(self, shares: Tensor, weights: Tensor) -> Tensor:
        """Return the steps at which the teacher's shares fall to these, [parts, trials]."""
        curves = torch.stack([rung.shares(weights) for rung in self.distances.values()], dim=-1)
        curves[..., -1] = 0  # By definition.
        # Where noise makes a curve rise, the lower value stands, which does not favour the student.
        curves = curves.clamp(min=0).cummin(-1).values
        logs = np.log(list(self.distances))
        pairs = zip(shares.flatten().tolist(), curves.flatten(0, 1).numpy(), strict=True)
        crossings = [np.interp(-share, -curve, logs) for share, curve in pairs]
        return torch.tensor(crossings).exp().view_as(shares)


def _is_clear(estimate: Estimate, errors: int = CLEAR) -> bool:
    return estimate.value > errors * estimate.error


def _bootstrap(prompts: int) -> Tensor:
    """Return weights [trials, prompts]: all ones, and then how often each resample has a prompt."""
    counts = np.random.default_rng(0).multinomial(prompts, [1 / prompts] * prompts, _RESAMPLES)
    return torch.cat([torch.ones(1, prompts), torch.from_numpy(counts).float()])
