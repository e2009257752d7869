"""The `sample` command, on a run or on any causal language model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from trainer.config.load import request_for_sampling
from trainer.engine.checkpoint_format import Checkpoint
from trainer.engine.world import World
from trainer.io.completions import write_completions
from trainer.models.causal_lm.generate import continuations
from trainer.models.causal_lm.origin import Origin
from trainer.recipes.science_lm import networks
from trainer.recipes.science_lm.settings import ScienceSettings
from trainer.sampling_request import SampleRequest

_FOR_MODELS = ("sampler.", "training.mixed_precision")


def continue_from_model(name: str, arguments: Sequence[str], request: SampleRequest) -> None:
    values = {"model.name_or_path": name, "science_lm.train_files": "unused"}
    asked = request_for_sampling(Path(name), values, arguments, _FOR_MODELS)
    settings = asked.settings(ScienceSettings, recipe="science_lm")
    continue_prompts(networks.open_origin(settings.model), settings, request)


def continue_prompts(
    origin: Origin,
    settings: ScienceSettings,
    request: SampleRequest,
    trained: Checkpoint | None = None,
) -> None:
    request.refuse_all_but()
    device, tokenizer = World.from_environment(request.device).device, origin.tokenizer
    network = networks.load_network(origin, settings, World(device=device), trained)
    prompts, size = [tokenizer.prompt(text) for text in request.prompts], request.batch_size
    torch.manual_seed(request.seed)

    def texts() -> Iterator[str]:
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            yield from network(continuations, tokenizer, batch, settings.sampler, device)

    write_completions(request.output, request.prompts, texts())
