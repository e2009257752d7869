"""What all of URSA's recipes do: open the model that they start from, and preview their own."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.config.settings import Settings
from trainer.engine.plan import Cluster, Stage, beside_the_networks
from trainer.engine.recipe import Recipe
from trainer.io.media import write_panels, write_preview
from trainer.io.previews import can_preview, forgiving
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import Grid
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.sizes import Footprint, read_decoding_cost
from trainer.recipes.ursa.compared_clips import write_compared
from trainer.recipes.ursa.settings import URSASettings
from trainer.runs.saved import SavedRun

PREVIEW_PROMPTS = 4

S = TypeVar("S", bound=URSASettings)


class URSARecipe(Recipe[S]):
    stream: tokenstream.Stream

    def __init__(self, settings: S, world: World) -> None:
        self._settings, self._base = settings, open_base(settings, world.device)
        self.inputs = self._base.inputs(settings.base.setting)
        self._previewer = Previewer(self._base, settings.experiment.sample_every, world.is_leader)


def open_base(settings: URSASettings, device: torch.device | None = None) -> URSACheckpoint:
    """Open the model that a run starts from.

    With a `device`, it tokenises as the run does. Without, it always splits special tokens.
    """
    base = settings.base
    return URSACheckpoint(
        base.name,
        device or torch.device("cpu"),
        weights=base.weights,
        from_scratch=base.from_scratch,
        split_special_tokens=device is None or bool(settings.training.split_special_tokens),
    )


def saved_base(run: SavedRun[S], device: torch.device | None = None) -> URSACheckpoint:
    """As `open_base`, but refuse a model that has changed since the run began."""
    base = open_base(run.settings, device)
    run.check_inputs(base.inputs(run.settings.base.setting))
    return base


class Previewer:
    """Draws the same prompts under the same noise as training goes on."""

    def __init__(self, checkpoint: URSACheckpoint, sample_every: int | None, is_leader: bool):
        self._checkpoint, self._is_leader = checkpoint, is_leader
        self._enabled = can_preview(sample_every, checkpoint.decoder.check_weights)

    def write(
        self,
        stem: Path,
        sampler: Sampler,
        prompt_ids: Tensor,
        seed: int,
        given: Tensor | None = None,
    ) -> None:
        """Write a preview. All ranks sample, as the network may be sharded; the first decodes."""
        if not self._enabled:
            return
        draws = Draws(seed, 0, range(len(prompt_ids)))
        grids = list(sampler.in_batches(prompt_ids, draws, 1, given))
        if not self._is_leader:
            return
        with forgiving(stem):
            decoder = self._checkpoint.decoder.load(self._checkpoint.device)
            write_preview(stem.with_suffix(".png"), [decoder.clip(codes) for codes in grids])

    def compare(
        self, stem: Path, grids: Mapping[str, Tensor], prompts: Sequence[str]
    ) -> Path | None:
        """Write a picture with a titled panel for each set of grids, and return its path.

        The grids are [rows, columns, *grid], with a row for each of the first prompts. Each clip
        is also kept on its own, in the folder `stem`, for `report` to play.
        """
        if self._enabled and self._is_leader:
            with forgiving(stem):
                decoder = self._checkpoint.decoder.load(self._checkpoint.device)
                panels = {
                    title: np.array([[decoder.clip(codes) for codes in row] for row in rows])
                    for title, rows in grids.items()
                }
                write_compared(stem, panels, prompts)
                return write_panels(stem, panels)
        return None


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
    """Plan previews of `predictions` with so many `branches`. `compared` clips are only decoded."""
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
