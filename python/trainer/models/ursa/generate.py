"""From prompts to pictures: the `sample` command, and previews during training."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.errors import UserError
from trainer.io.benchmarks import BenchmarkFolder
from trainer.io.files import write_json
from trainer.io.media import write_clip, write_panels, write_preview
from trainer.io.previews import can_preview, forgiving
from trainer.io.terminal import progress_bar
from trainer.models.family import Sample, SampleRequest
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.generation import Generation, Model, make_sampler
from trainer.models.ursa.sampler import Sampler

__all__ = ["Previewer", "make_sampler", "sample_in_batches", "write_samples"]

PREVIEW_PROMPTS = 4


def sample_in_batches(
    sampler: Sampler, prompt_ids: Tensor, draws: Draws, batch_size: int, given: Tensor | None = None
) -> Iterator[Tensor]:
    """One grid of codes per prompt, the same whatever the batch size."""
    for start in range(0, len(prompt_ids), batch_size):
        rows = slice(start, start + batch_size)
        part = dataclasses.replace(draws, samples=draws.samples[rows])
        yield from sampler.sample(prompt_ids[rows], part, None if given is None else given[rows])


def write_samples(
    checkpoint: URSACheckpoint,
    recorded: SamplingRecord,
    request: SampleRequest,
    weights: Callable[[str], Tensor] | None = None,
) -> None:
    """Fill a benchmark's folder, or add numbered files, each with a JSON file of its settings."""
    model = Model(checkpoint, recorded, weights, request.compiled)
    generation = Generation(model, request)
    settings = {"seed": request.seed, **generation.settings()}
    suffix = request.format or ("mp4" if generation.is_video else "png")

    def write(files: Mapping[Sample, Path]) -> None:
        batches = request.batches(list(files))
        with progress_bar("sampling", sum(map(len, batches))) as advance:
            for batch in batches:
                decoder = model.decoder  # A fault in it should show before minutes of sampling.
                for sample, codes in zip(batch, generation.codes(batch), strict=True):
                    write_clip(files[sample], decoder.clip(codes), request.fps)
                    if not request.layout:
                        prompt = generation.prompts[sample.place]
                        made = {"prompt": prompt, "index": sample.place, "sample": sample.number}
                        write_json(files[sample].with_suffix(".json"), made | settings)
                    advance(str(files[sample]))

    if benchmark := request.layout:
        if suffix != benchmark.format:
            raise UserError(
                f"--layout {benchmark.name} takes {benchmark.format} files, not {suffix}. "
                "Check the model, and --frames."
            )
        settings |= {
            "model": model.fingerprint(),
            "model_content": model.content_digest(),
            "fps": request.fps,
        }
        with BenchmarkFolder(request, benchmark).missing(settings) as files:
            write(files)
    else:
        write({sample: stem.with_suffix(f".{suffix}") for sample, stem in request.stems().items()})


class Previewer:
    """Pictures of the same prompts under the same noise, as training goes on."""

    def __init__(self, checkpoint: URSACheckpoint, sample_every: int | None, is_leader: bool):
        self._checkpoint, self._is_leader = checkpoint, is_leader
        self._enabled = can_preview(sample_every, checkpoint.decoder.check_weights)

    def write(
        self,
        stem: Path,
        sampler: Sampler,
        prompt_ids: Tensor,
        seed: int,
        given: Tensor | None = None,
    ) -> None:
        """Every rank samples, since the network may be sharded; the first one decodes."""
        if not self._enabled:
            return
        draws = Draws(seed, 0, range(len(prompt_ids)))
        grids = list(sample_in_batches(sampler, prompt_ids, draws, 1, given))
        if not self._is_leader:
            return
        with forgiving(stem):
            decoder = self._checkpoint.decoder.load(self._checkpoint.device)
            write_preview(stem.with_suffix(".png"), [decoder.clip(codes) for codes in grids])

    def compare(self, stem: Path, grids: Mapping[str, Tensor]) -> Path | None:
        """A titled panel for each set of grids, [rows, columns, *grid]. Videos move."""
        if self._enabled and self._is_leader:
            with forgiving(stem):
                decoder = self._checkpoint.decoder.load(self._checkpoint.device)
                panels = {
                    title: np.array([[decoder.clip(codes) for codes in row] for row in rows])
                    for title, rows in grids.items()
                }
                return write_panels(stem, panels)
        return None
