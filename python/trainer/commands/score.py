"""The `score` command."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from trainer.commands.advice import advising_on_machine
from trainer.config.settings import Device
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.terminal import log, progress_bar

if TYPE_CHECKING:
    from trainer.compute.world import World
    from trainer.io.samples import SampleFile

# The other ranks wait while the first downloads the model and hashes the samples.
_PATIENCE = timedelta(days=1)
_LESS_MEMORY = "Use a smaller --model, or --device cpu."


def score(
    samples: Annotated[Path, Argument(help="A folder that `sample` wrote.")],
    model: Annotated[
        str, Option(help="An image-text model's folder or Hugging Face id, or an installed scorer.")
    ],
    output: Annotated[
        Path | None, Option(help="The table to write. Default: scores.jsonl in that folder.")
    ] = None,
    device: Annotated[Device, Option(help="Where to run.")] = "auto",
) -> None:
    """Score how well each sample shows its prompt, in a table for `data encode --score`.

    With --gpus N, the GPUs share the work. The same command again scores only what is new.
    """
    from trainer.compute.world import World
    from trainer.data.score_table import ScoreTable

    samples = samples.expanduser()
    table = ScoreTable((output or samples / "scores.jsonl").expanduser(), model)
    world = World.from_environment(device)
    with world.connected(_PATIENCE), advising_on_machine(_LESS_MEMORY):
        scores = world.on_leader(table.known)
        files = world.on_leader(partial(_fingerprinted, samples, model))
        missing = {key: file for file, key in files.items() if key not in scores}
        reused = sum(key in scores for key in files.values())
        for new in _in_rounds(missing, model, world):
            world.on_leader(partial(table.note, new))
            scores |= new
        world.on_leader(partial(table.write, files, scores))
    mean = sum(scores[key] for key in files.values()) / len(files)
    log.info(
        f"Wrote {table.path}: {len(files):,} samples, of which {reused:,} were scored before, "
        f"with a mean score of {mean:.4g}."
    )
    if strip := next((file for file in files if file.is_strip), None):
        log.warning(
            f"{strip.path} is a video with its frames side by side, which `data encode` would "
            "take for one picture. To make pairs, sample with --format mp4."
        )
    elif len({file.prompt for file in files}) == len(files):
        log.info("No prompt has two samples to pair. For pairs, sample with --samples-per-prompt.")
    else:
        log.info("To make pairs of it, give it to `data encode` with --score score.")


def _fingerprinted(folder: Path, model: str) -> dict["SampleFile", str]:
    """Return a folder's samples, each with a hash of all that its score depends on."""
    from trainer.io.samples import read_samples
    from trainer.models.scorer import scorer_fingerprint

    files, scorer = read_samples(folder), scorer_fingerprint(model)
    return {file: digest([scorer, file.fingerprint()])[:32] for file in files}


def _in_rounds(
    files: Mapping[str, "SampleFile"], model: str, world: "World"
) -> Iterator[dict[str, float]]:
    """Score one file on each rank at a time, and yield each round's scores under their keys."""
    from trainer.models.scorer import Assessor

    if not files:
        return
    assessor = world.each(lambda: Assessor(model).to(world.device))

    def score_of(key: str) -> float:
        if (value := assessor.assess(files[key].clip(), files[key].prompt).score) is None:
            raise UserError(
                f"{model} reads no text, so it cannot tell whether a sample shows its prompt. "
                "Give an image-text model, such as google/siglip-base-patch16-224."
            )
        return value

    def score_own(keys: list[str]) -> dict[str, float]:
        return {key: score_of(key) for key in keys[world.rank :: world.size]}

    keys = list(files)
    with progress_bar("scoring", len(keys)) as advance:
        for start in range(0, len(keys), world.size):
            parts = world.together(partial(score_own, keys[start : start + world.size]))
            scores = {key: value for part in parts for key, value in part.items()}
            yield scores
            advance(count=len(scores))
