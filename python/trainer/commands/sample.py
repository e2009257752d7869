import itertools
from collections.abc import Sequence
from pathlib import Path

import tokenstream
from trainer.commands.runs import open_run
from trainer.engine.run_folder import RunFolder
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.models.hub import locate_model
from trainer.models.omnivoice.config import is_checkpoint
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.generate import write_samples
from trainer.sampling_request import SampleRequest

# These need their run, to find the model that they belong to.
_BARE_WEIGHTS = ("student.pt", "pytorch_lora_weights.safetensors")


def read_prompts(given: list[str], source: str | None, column: str, limit: int | None) -> list[str]:
    if source is None:
        if not given:
            raise UserError("Nothing to sample: give --prompt TEXT or --prompts FILE.")
        if limit:
            raise UserError("--limit applies only to --prompts FILE.")
        return given
    with tokenstream.Stream(source, batch_size=256, column=column, shuffle=False) as stream:
        texts = (text for batch in stream for text in batch.text)
        return [*given, *itertools.islice(texts, limit)]


def sample_from(
    model: str, overrides: Sequence[str], step: int | None, ema: bool, request: SampleRequest
) -> None:
    path = Path(model).expanduser()
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        raise UserError(f"Give the run's folder, {path.parent.parent}, and choose with --step N.")
    is_bare = any((path / name).is_file() for name in _BARE_WEIGHTS)
    if is_bare and path == RunFolder(path.parent.parent).final:
        path = path.parent.parent
    if RunFolder(path).config.is_file() and not (path / "transformer").is_dir():
        recipe, run = open_run(path, overrides, step, ema)
        recipe.sample(run, request)
        return
    if is_checkpoint(locate_model(model, only=["config.json"])) and not (step or ema):
        from trainer.recipes.tts.speech import speak_from_checkpoint

        speak_from_checkpoint(model, overrides, request)
        return
    if overrides or step or ema:
        raise UserError(
            f"Settings, --step and --ema apply to a run's folder, which {model} is not. "
            "A prompt is given as --prompt TEXT."
        )
    checkpoint = URSACheckpoint(model, World.from_environment(request.device).device)
    write_samples(checkpoint, checkpoint.sampling, request)
