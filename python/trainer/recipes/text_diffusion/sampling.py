"""The `sample` command, for a run or for a model that stands alone."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.compute.world import World
from trainer.config import schema
from trainer.config.load import request_for_sampling
from trainer.config.settings import ParallelSettings
from trainer.errors import UserError
from trainer.io.files import read_json, write_json
from trainer.io.terminal import log
from trainer.models.completions import share_completions
from trainer.models.diffusion_gemma.checkpoint import Pretrained
from trainer.models.diffusion_gemma.sampler import Sampler
from trainer.models.diffusion_gemma.settings import SamplerSettings
from trainer.models.family import Batch, SampleRequest
from trainer.recipes.text_diffusion import networks
from trainer.recipes.text_diffusion.examples import Encoder
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings
from trainer.runs.checkpoint_format import Checkpoint

# How an export was trained to be asked, which transformers' files have no place for.
RECORD = "sampling.json"
_VERSION = 1
_RECORDED = (
    "text_diffusion.instructions",
    "text_diffusion.prompt_length",
    "text_diffusion.canvas_length",
    "text_diffusion.canvases",
    "training.mixed_precision",
    *(key for key, _ in schema.leaves(SamplerSettings, "sampler.")),
)


def write_record(folder: Path, settings: TextDiffusionSettings) -> None:
    values = schema.flatten(settings)
    values["text_diffusion.instructions"] = settings.text_diffusion.system_text
    write_json(folder / RECORD, {"version": _VERSION, **{key: values[key] for key in _RECORDED}})


def standalone_settings(
    base: Pretrained, arguments: Sequence[str], compiled: bool = False
) -> TextDiffusionSettings:
    """The arguments, over what an export recorded, over what the model's config says."""
    path = base.folder / RECORD
    values = {
        "text_diffusion.canvas_length": base.canvas_length,
        "training.mixed_precision": "bf16" if base.is_bfloat16 else "no",
        **(_read_record(path) if path.exists() else {}),
        "text_diffusion.lora_rank": 0,
        # Required of any run, and unused here.
        "text_diffusion.model": "unused",
        "text_diffusion.data": "unused",
    }
    request = request_for_sampling(path, values, arguments, _RECORDED, compiled)
    return request.settings(TextDiffusionSettings, recipe="text_diffusion")


def _read_record(path: Path) -> dict[str, Any]:
    recorded = read_json(path)
    if (version := recorded.pop("version", None)) != _VERSION:
        raise UserError(f"{path} has version {version}, and this release reads {_VERSION}.")
    if unknown := sorted(recorded.keys() - set(_RECORDED)):
        raise UserError(f"{path}: {unknown[0]} does not apply. These do: {', '.join(_RECORDED)}.")
    return recorded


def complete(
    base: Pretrained,
    settings: TextDiffusionSettings,
    request: SampleRequest,
    trained: Checkpoint | None = None,
) -> None:
    request.refuse_all_but("steps", "prompt_length", "samples_per_prompt")
    if request.steps == 1:
        raise UserError("--steps counts the times from noise to text, so it must be at least 2.")
    objective, tokenizer = settings.text_diffusion, base.tokenizer
    lengths = dataclasses.replace(
        objective, prompt_length=request.prompt_length or objective.prompt_length
    )
    examples = list(map(Encoder(tokenizer, lengths, objective.system_text), request.prompts))
    if cut := [number for number, example in enumerate(examples, 1) if example.cuts]:
        log.warning(
            f"{len(cut):,} of the prompts, first number {cut[0]}, lose their end beyond "
            f"{lengths.prompt_length} tokens. Raise --prompt-length."
        )
    alone = World(device=World.from_environment(request.device).device)
    network = networks.frozen_network(base, settings, trained, alone, ParallelSettings())
    options = dataclasses.replace(settings.sampler, steps=request.steps or settings.sampler.steps)
    sampler = Sampler(network, options, lengths, tokenizer.stop_ids)

    unfinished: set[int] = set()

    def texts(batch: Batch) -> Iterator[str]:
        prompts = [examples[place].prompt for place in batch.places]
        generations = sampler(prompts, batch.seed, batch.places[0])
        for place, generation in zip(batch.places, generations, strict=True):
            if not generation.has_stopped:
                unfinished.add(place)
            yield tokenizer.decode(generation.ids)

    share_completions(request, texts)
    for place in sorted(set().union(*request.ranks.gather(unfinished))):
        log.warning(
            f"The response to prompt {place + 1} is cut off at {lengths.response_length} tokens. "
            "Raise text_diffusion.canvases."
        )
