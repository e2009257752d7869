"""A sampler with no chance after its starting noise, so that a student can learn what it does.

Each place holds a point y = noise + s · e(clean code) among the codes' vectors e. As the signal s
grows, the code nearest to y moves towards the clean one, much as on the metric path. So y can
follow DDIM, dy/ds = the expected e(clean code), with a network that sees only the nearest codes.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.sampler import starting_with
from trainer.recipes.ursa.distill.networks import Role

# A multiple of every `student_steps`, so that the flow passes through each of a student's times.
FLOW_STEPS = 8
# Of the logarithm of the noises' lengths. With one length, sparse codes would all change at once.
_SPREAD = 0.4
_TRIAL_PAIRS, _TRIAL_SIGNALS = 1024, [0.0, *np.geomspace(0.05, 20, 31).tolist()]
_LOGITS_AT_ONCE = 2**26


class Flow:
    def __init__(self, path: MetricPath) -> None:
        self._vectors, random = path.vectors, np.random.default_rng(0)
        lengths = torch.tensor(random.lognormal(0, _SPREAD, (len(path.vectors), 1)))
        # The point that each code of the starting noise stands for.
        self.noises = lengths.to(path.vectors) * path.vectors
        pairs = torch.from_numpy(random.integers(len(path.vectors), size=(2, _TRIAL_PAIRS)))
        self.signals = _signals(path, self.noises.cpu()[pairs[0]], path.vectors.cpu()[pairs[1]])

    @torch.no_grad()
    def run(
        self, network: Role, prompt_ids: Tensor, noise: Tensor, given: Tensor | None
    ) -> list[Tensor]:
        """Return the grid at each of `FLOW_STEPS` times, and then the sample."""
        points, grids = self.noises[noise.flatten(1)], [starting_with(given, noise)]

        def add(codes: Tensor) -> None:
            grids.append(starting_with(given, codes.view_as(noise)))

        slopes, strides = list[Tensor](), np.diff(self.signals).tolist()
        for step, stride in enumerate(strides):
            hidden = network(grids[-1], prompt_ids, None).cond
            slopes.append(network.head(hidden, _expected, self._vectors))
            points += stride * slopes[-1]
            # Adams and Bashforth's second order keeps variety that Euler's step loses.
            if step and strides[step - 1]:
                points += stride**2 / (2 * strides[step - 1]) * (slopes[-1] - slopes[-2])
            add(_likeliest(points, self._vectors))
        add(network.head(network(grids[-1], prompt_ids, None).cond, _likeliest))
        return grids


def _signals(path: MetricPath, noises: Tensor, cleans: Tensor) -> list[float]:
    """Return the s for each of the flow's times: where its codes are as clean as the path's."""
    vectors = path.vectors.cpu()
    to_noise, to_clean = noises @ vectors.T, cleans @ vectors.T
    in_flow = [
        to_clean.gather(1, to_noise.add(to_clean, alpha=signal).argmax(1, keepdim=True)).mean()
        for signal in _TRIAL_SIGNALS
    ]
    on_path = [
        ((2 * path.beta(time) * to_clean).softmax(1) * to_clean).sum(1).mean()
        for time in path.times(FLOW_STEPS)
    ]
    # Each as a share of the way from noise to clean.
    wanted, reached = ((np.array(x) - float(x[0])) / (1 - float(x[0])) for x in (on_path, in_flow))
    return [0.0, *np.interp(wanted[1:], reached, _TRIAL_SIGNALS).tolist()]


def _expected(hidden: Tensor, weight: Tensor, vectors: Tensor) -> Tensor:
    """Return the mean of the codes' vectors under a head's prediction."""
    means = [logits.float().softmax(-1) @ vectors for logits in _logits(hidden, weight)]
    return torch.cat(means, dim=1)


def _likeliest(hidden: Tensor, weight: Tensor) -> Tensor:
    return torch.cat([logits.argmax(-1) for logits in _logits(hidden, weight)], dim=1)


def _logits(hidden: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """Yield the logits of states [B, N, width], for some of the N places at a time."""
    places = max(1, _LOGITS_AT_ONCE // (len(hidden) * len(weight)))
    return (F.linear(some, weight.to(some.dtype)) for some in hidden.split(places, dim=1))
