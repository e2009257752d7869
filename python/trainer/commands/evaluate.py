from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainer.commands.advice import advising
from trainer.commands.runs import (
    Choice,
    Standalone,
    changed_settings,
    find_model,
    open_run,
    read_settings,
)
from trainer.compute.placement import attention_of
from trainer.compute.world import World
from trainer.config.load import parse_overrides
from trainer.config.settings import Settings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.runs.folder import RunFolder


def evaluate_model(
    name: str, overrides: Sequence[str], choice: Choice, output: Path | None
) -> None:
    with ExitStack() as held:
        found = find_model(name, overrides, choice, held)
        if output and (isinstance(found, Path) or found.run):
            raise UserError(f"--output does not apply to a run: its scores go to {name}.")
        if isinstance(found, Path):
            written = _evaluate_run(found, overrides, choice, held)
        else:
            written = _evaluate_standalone(name, found, overrides, choice, output)
    log.info(f"Wrote {written}")


def _evaluate_standalone(
    name: str, found: Standalone, overrides: Sequence[str], choice: Choice, output: Path | None
) -> Path:
    if found.run:
        folder = found.run
        recipe, settings = read_settings(folder.path, overrides)
    else:
        recipe, settings = found.recipe, found.recipe.settings_to_evaluate(found.model, overrides)
        if output is None or RunFolder(output).config.exists():
            raise UserError(
                f"{name} is not a run's folder, so give --output DIR, a folder for its scores "
                "that is no run's either."
            )
        folder = RunFolder(output)
    with _ranks(settings) as world:
        scores = recipe.evaluate_pretrained(found.model, settings, folder, world)
        if found.run:
            stem, changes = f"final{'-ema' * choice.ema}", changed_settings(folder.path, overrides)
        else:
            weights = found.model.weights or found.model.name
            stem, changes = "model", {"weights": weights, **parse_overrides(overrides)}
        own = folder.evaluations / f"{stem}.json"
        return world.on_leader(lambda: folder.write_scores(own, scores, changes))


def _evaluate_run(path: Path, overrides: Sequence[str], choice: Choice, held: ExitStack) -> Path:
    with _ranks(read_settings(path, overrides)[1]) as world:
        recipe, run = open_run(path, overrides, choice, held, world)
        scores = recipe.evaluate(run, world)
        return world.on_leader(lambda: run.write_scores(scores))


@contextmanager
def _ranks(settings: Settings) -> Iterator[World]:
    world = World.for_run(settings.training)
    with (
        advising(settings, "Lower the evaluation's batch size, or use larger GPUs."),
        attention_of(settings.training, world.device),
        world.connected(settings.parallel.timeout, even_alone=bool(settings.parallel.cpu_offload)),
    ):
        yield world
