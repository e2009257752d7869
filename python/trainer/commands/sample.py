from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from trainer.commands.advice import advising_on_machine
from trainer.commands.runs import Choice, Standalone, find_model, open_run, read_settings
from trainer.compute.placement import attention_of
from trainer.compute.world import World
from trainer.config.load import Request, parse_overrides
from trainer.config.settings import Settings, TrainingSettings
from trainer.engine.recipe import Recipe
from trainer.io.locks import reserved_numbers
from trainer.models.family import SampleRequest

# Ranks work alone, and wait only at the end, for as long as the slowest takes.
_PATIENCE = timedelta(days=7)
_LESS_MEMORY = "Lower --batch-size, or ask for smaller samples."
# These apply to any model, with or without its run.
_KERNELS = ("training.compile=", "training.attention=")
# A recipe that does not share its sampling may predate these, and would ignore them.
_NEEDS_SHARING = (
    *("samples_per_prompt", "layout", "weights"),
    *("image", "video", "video_frames", "condition_noise"),
)


def sample_from(
    model: str, overrides: Sequence[str], choice: Choice, request: SampleRequest
) -> None:
    world = World.from_environment(request.device)
    sample: Callable[[SampleRequest], None]
    with ExitStack() as held, world.connected(_PATIENCE):
        found = find_model(model, overrides, choice, held)
        if isinstance(found, Path):
            recipe, run = open_run(found, overrides, choice, held, world)
            training, sample = run.settings.training, partial(recipe.sample, run)
        else:
            recipe, training = found.recipe, _kernels_for(found, overrides, world)
            others = [word for word in found.arguments if not word.startswith(_KERNELS)]
            sample = partial(recipe.sample_pretrained, found.model.name, others)
            request = replace(request, weights=found.model.weights)
        with advising_on_machine(_LESS_MEMORY), attention_of(training, world.device):
            _on_ranks(recipe, sample, replace(request, compiled=training.compile), world, held)


def _kernels_for(found: Standalone, overrides: Sequence[str], world: World) -> TrainingSettings:
    """Read the settings that choose kernels: a run's own, or for a model those of the command."""
    if found.run:
        return read_settings(found.run.path, overrides)[1].training
    given = parse_overrides([word for word in overrides if word.startswith(_KERNELS)])
    precision = "bf16" if world.device.type == "cuda" else "no"
    data = {"recipe": "", "training": {"max_train_steps": 1, "mixed_precision": precision}}
    return Request(Path(found.model.name), data, given).settings(Settings).training


def _on_ranks(
    recipe: type[Recipe[Any]],
    sample: Callable[[SampleRequest], None],
    request: SampleRequest,
    world: World,
    held: ExitStack,
) -> None:
    if recipe.shares_sampling:
        numbers = reserved_numbers(request.output, request.count)
        first = None if request.layout else world.on_leader(lambda: held.enter_context(numbers))
        sample(replace(request, ranks=world, first_number=first))
    else:
        request.refuse(*_NEEDS_SHARING, making="this recipe")
        world.on_leader(partial(sample, request))
