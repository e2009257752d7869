"""The loss and accuracy on held-out pairs, under the same noise every time."""

from collections import defaultdict

import torch

from trainer.draws import Draws
from trainer.engine.world import World
from trainer.recipes.dpo.data import PairData
from trainer.recipes.dpo.objective import Objective
from trainer.recipes.dpo.settings import DPOSettings


class Validation:
    def __init__(self, settings: DPOSettings, data: PairData, world: World) -> None:
        self._reader, self._world = data.reader, world
        self._seed, self._size = settings.training.seed, settings.dpo.batch_size_per_gpu
        self._stream = data.validation(world)
        self._start = self._stream.state_dict()
        self.pairs = self._stream.num_rows
        # A missing column should not wait for the first validation to be reported.
        self._reader.read(self._stream, next(self._stream), self._size)
        self._stream.load_state_dict(self._start)

    @torch.no_grad()
    def __call__(self, objective: Objective) -> dict[str, float]:
        """Means over the pairs. A pair's noise follows from its position, on any world size."""
        world, size, stream = self._world, self._size, self._stream
        totals: dict[str, float] = defaultdict(float)
        for first in range(0, self.pairs, size * world.size):
            mine = range(first + world.rank * size, first + (world.rank + 1) * size)
            (pairs,) = world.each(lambda: self._reader.read(stream, next(stream), size))
            scores = objective(pairs, Draws(self._seed, 0, mine), "validation")
            # Past the end, the stream begins again. Those pairs only keep the ranks in step.
            counted = max(0, self.pairs - mine.start)
            for name, values in scores.items():
                totals[name] += values[:counted].sum().item()
        stream.load_state_dict(self._start)
        ranks = world.gather(dict(totals))
        return {name: sum(rank[name] for rank in ranks) / self.pairs for name in totals}
