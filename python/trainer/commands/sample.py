from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from trainer.commands.runs import Choice, find_model, open_run
from trainer.engine.placement import attention_of
from trainer.engine.recipe import Recipe
from trainer.engine.world import World
from trainer.sampling_request import SampleRequest

# Ranks work alone, and wait only at the end, for as long as the slowest takes.
_PATIENCE = timedelta(days=7)
# A recipe that does not share its sampling may predate these, and would ignore them.
_NEEDS_SHARING = (
    *("samples_per_prompt", "layout", "weights"),
    *("image", "video", "video_frames", "condition_noise"),
)


def sample_from(
    model: str, overrides: Sequence[str], choice: Choice, request: SampleRequest
) -> None:
    found, world = find_model(model, overrides, choice), World.from_environment(request.device)
    with world.connected(_PATIENCE):
        if isinstance(found, Path):
            recipe, run = open_run(found, overrides, choice, world)
            with attention_of(run.settings.training, world.device):
                _on_ranks(recipe, partial(recipe.sample, run), request, world)
        else:
            sample = partial(found.recipe.sample_pretrained, found.model.name, found.arguments)
            _on_ranks(found.recipe, sample, replace(request, weights=found.model.weights), world)


def _on_ranks(
    recipe: type[Recipe[Any]],
    sample: Callable[[SampleRequest], None],
    request: SampleRequest,
    world: World,
) -> None:
    if recipe.shares_sampling:
        sample(replace(request, ranks=world))
    else:
        request.refuse(*_NEEDS_SHARING, making="this recipe")
        world.on_leader(partial(sample, request))
