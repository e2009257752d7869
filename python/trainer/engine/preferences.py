"""What direct preference optimisation (DPO) is for any model: its loss, and held-out means."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World

Pairs = TypeVar("Pairs")


def pair_scores(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """From rewards: β times the policy's gain in log-likelihood over its reference."""
    margins = chosen - rejected
    return {"loss": F.softplus(-margins), "accuracy": (margins > 0).float(), "margins": margins}


class HeldOutPairs(Generic[Pairs]):
    """`stream` is this rank's share, in order, `size` pairs at a time and without end."""

    def __init__(
        self,
        stream: tokenstream.Stream,
        read: Callable[[tokenstream.Batch], Pairs],
        size: int,
        seed: int,
        world: World,
    ) -> None:
        self._stream, self._read = stream, read
        self._size, self._seed, self._world = size, seed, world
        self._start = stream.state_dict()
        self.count = stream.num_rows
        # A missing column should not wait for the first validation to be reported.
        read(next(stream))

    @torch.no_grad()
    def means(self, score: Callable[[Pairs, Draws], Mapping[str, Tensor]]) -> dict[str, float]:
        """A pair's noise follows from its position, so it is the same each time, on any ranks."""
        world, size = self._world, self._size
        totals: dict[str, float] = defaultdict(float)
        self._stream.load_state_dict(self._start)
        for first in range(0, self.count, size * world.size):
            mine = range(first + world.rank * size, first + (world.rank + 1) * size)
            pairs = world.each(lambda: self._read(next(self._stream)))
            # Past the end, the stream begins again. Those pairs only keep the ranks in step.
            counted = max(0, self.count - mine.start)
            for name, values in score(pairs, Draws(self._seed, 0, mine)).items():
                totals[name] += values[:counted].sum().item()
        ranks = world.gather(dict(totals))
        return {name: sum(rank[name] for rank in ranks) / self.count for name in totals}
