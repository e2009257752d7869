"""The stages of a plan in which a run draws and decodes its previews."""

import math

from trainer.config.settings import Settings
from trainer.engine.plan import Cluster, Stage, beside_the_networks
from trainer.models.ursa.config import Grid
from trainer.models.ursa.footprint import Footprint
from trainer.models.ursa.generate import PREVIEW_PROMPTS
from trainer.models.ursa.sizes import read_decoding_cost


def preview_stages(
    settings: Settings,
    cluster: Cluster,
    model: str,
    grid: Grid,
    footprint: Footprint,
    *,
    predictions: int,
    branches: int,
    compared: int = 0,
) -> list[Stage]:
    """A clip takes `predictions` of so many `branches`. `compared` more clips are only decoded."""
    steps = settings.training.max_train_steps
    every = settings.experiment.steps_between_previews(steps)
    if not every or not (decoding := read_decoding_cost(model, grid)):
        return []
    clips = PREVIEW_PROMPTS * math.ceil(steps / every)
    return [
        Stage(
            name="previews",
            # Every rank draws all of them, since the network is sharded.
            flops=cluster.gpus * clips * footprint.sampling_flops(predictions, branches),
            moments=beside_the_networks(sampling=footprint.in_sampling(branches)),
        ),
        Stage(
            name="decoder",
            flops=(clips + compared) * decoding.flops,
            moments=beside_the_networks(decoder=decoding.memory),
        ),
    ]
