"""The model of a run: as it starts, as of a checkpoint, and merged for transformers."""

from pathlib import Path

from trainer.compute.placement import for_inference, overlaid
from trainer.compute.world import World
from trainer.config.settings import ParallelSettings
from trainer.engine.recipe import SavedRun
from trainer.models.diffusion_gemma import adapter
from trainer.models.diffusion_gemma.checkpoint import Pretrained
from trainer.models.library import LibraryNetwork, Reader
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "model"
MODEL_SETTING = "text_diffusion.model"


def saved_base(run: SavedRun[TextDiffusionSettings]) -> Pretrained:
    base = Pretrained(run.settings.text_diffusion.model)
    run.check_inputs(base.inputs(MODEL_SETTING))
    return base


def starting_network(
    base: Pretrained, settings: TextDiffusionSettings
) -> tuple[LibraryNetwork, Reader]:
    """On the meta device, with the weights to place it with."""
    objective, network = settings.text_diffusion, base.outline()
    read = base.reader(network)
    if objective.lora_rank:
        adapter.add_adapter(network, objective.lora_rank, objective.lora_scale)
        read = adapter.with_fresh_adapter(network, read, settings.training.seed)
    return network, read


def frozen_network(
    base: Pretrained,
    settings: TextDiffusionSettings,
    trained: Checkpoint | None,
    world: World,
    parallel: ParallelSettings,
) -> LibraryNetwork:
    """For sampling, in the precision of training."""
    network, initial = starting_network(base, settings)
    placement = for_inference(world, settings.training, parallel)
    return placement.place(network.requires_grad_(False), overlaid(initial, trained))


def write_merged(run: SavedRun[TextDiffusionSettings], folder: Path) -> None:
    """From files to files, a tensor at a time. No network is built."""
    objective, trained = run.settings.text_diffusion, run.weights(LEARNER)
    tuned = adapter.merger(trained.read, trained.names(), objective.lora_scale)
    saved_base(run).write(folder, tuned, canvas_length=objective.canvas_length)
