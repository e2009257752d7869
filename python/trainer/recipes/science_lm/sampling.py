"""The `sample` command, on a run or on any causal language model."""

from collections.abc import Sequence
from pathlib import Path

from trainer.compute.world import World
from trainer.config.load import request_for_sampling
from trainer.errors import UserError
from trainer.models.causal_lm.generate import continuations
from trainer.models.causal_lm.origin import Origin
from trainer.models.completions import share_completions
from trainer.models.family import Batch, SampleRequest, derived_seed
from trainer.recipes.science_lm import networks
from trainer.recipes.science_lm.settings import ScienceSettings
from trainer.runs.checkpoint_format import Checkpoint

_FOR_MODELS = ("sampler.", "training.mixed_precision")


def continue_from_model(name: str, arguments: Sequence[str], request: SampleRequest) -> None:
    values = {"model.name_or_path": name, "science_lm.train_files": "unused"}
    asked = request_for_sampling(Path(name), values, arguments, _FOR_MODELS, request.compiled)
    settings = asked.settings(ScienceSettings, recipe="science_lm")
    continue_prompts(networks.open_origin(settings.model), settings, request)


def continue_prompts(
    origin: Origin,
    settings: ScienceSettings,
    request: SampleRequest,
    trained: Checkpoint | None = None,
) -> None:
    request.refuse_all_but("samples_per_prompt")
    if request.samples_per_prompt > 1 and not settings.sampler.temperature:
        raise UserError("At sampler.temperature=0, all of a prompt's samples would be the same.")
    device, tokenizer = World.from_environment(request.device).device, origin.tokenizer
    network = networks.load_network(origin, settings, World(device=device), trained)
    prompts = [tokenizer.prompt(text) for text in request.prompts]

    def texts(batch: Batch) -> list[str]:
        ids = [prompts[place] for place in batch.places]
        # Negative, or the second prompt would get the noise of the first prompt's second sample.
        seeds = [derived_seed(batch.seed, -place) for place in batch.places]
        made: list[str] = network(continuations, tokenizer, ids, settings.sampler, device, seeds)
        return made

    share_completions(request, texts)
