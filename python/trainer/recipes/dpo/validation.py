"""The loss and accuracy on held-out pairs, under the same noise every time."""

from functools import partial

from trainer.compute.world import World
from trainer.data.held_out import rows_identity
from trainer.engine.preferences import HeldOutPairs
from trainer.models.pretrained import digest
from trainer.recipes.dpo.data import PairData
from trainer.recipes.dpo.objective import Objective
from trainer.recipes.dpo.settings import DPOSettings


class Validation:
    def __init__(self, settings: DPOSettings, data: PairData, world: World) -> None:
        stream, size = data.validation(world), settings.dpo.batch_size_per_gpu
        self._held_out = HeldOutPairs(
            stream,
            lambda batch: data.reader.read(stream, batch, size)[0],
            size,
            settings.training.seed,
            world,
        )
        self.pairs = self._held_out.count
        dpo = settings.dpo
        # The same for two losses only if they are of the same pairs, scored alike.
        self.basis = digest([rows_identity(stream), settings.training.seed, dpo.beta, dpo.branches])

    def __call__(self, objective: Objective) -> dict[str, float]:
        return self._held_out.means(partial(objective, purpose="validation"))
