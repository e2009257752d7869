import itertools
from collections.abc import Sequence
from pathlib import Path

import tokenstream
from trainer.commands.runs import Choice, open_run
from trainer.engine.placement import attention_of
from trainer.engine.run_folder import RunFolder
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.io.hub import locate_model
from trainer.recipes import recipe_that_recognises
from trainer.sampling_request import SampleRequest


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
    model: str, overrides: Sequence[str], choice: Choice, request: SampleRequest
) -> None:
    path = Path(model).expanduser()
    if path.parent.name == "checkpoints" and path.name.startswith("step-"):
        raise UserError(f"Give the run's folder, {path.parent.parent}, and choose with --step N.")
    # Some pipelines have a config.yaml of their own.
    if not RunFolder(path).config.is_file() or (path / "transformer").is_dir():
        if owner := recipe_that_recognises(locate_model(model, only=["*config.json"])):
            if choice != Choice():
                raise UserError(
                    f"--best, --step and --ema apply to a run's folder, which {model} is not."
                )
            owner.sample_pretrained(model, overrides, request)
            return
        path = _run_that_wrote(path)
    recipe, run = open_run(path, overrides, choice)
    with attention_of(run.settings.training, World.from_environment(request.device).device):
        recipe.sample(run, request)


def _run_that_wrote(final: Path) -> Path:
    """Bare weights, such as an adapter's, need their run to find the model that they belong to."""
    run = RunFolder(final.parent.parent)
    if final != run.final:
        raise UserError(
            f"{final} is neither a run's folder, which has a config.yaml, nor a whole model of a "
            "kind that can be sampled. Give the experiment.output_dir of a run."
        )
    return run.path
