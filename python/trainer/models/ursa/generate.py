"""From prompts to pictures: the `sample` command, and previews during training."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from trainer.config.settings import Backend
from trainer.draws import Draws
from trainer.io.files import write_json
from trainer.io.media import first_free_number, write_clip, write_panels, write_preview
from trainer.io.previews import can_preview, forgiving
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.prompts import motion_prefix
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.transformer import URSA
from trainer.sampling_request import SampleRequest
from trainer.terminal import log, progress_bar


def make_sampler(
    checkpoint: URSACheckpoint,
    network: URSA,
    record: SamplingRecord,
    adapter: str | None = None,
    backend: Backend = "auto",
) -> Sampler:
    return Sampler(
        network=network,
        path=checkpoint.path,
        grid=checkpoint.decoder.config.grid(record.num_frames, record.height, record.width),
        steps=record.num_inference_steps,
        student_times=tuple(record.times) if record.times else None,
        guidance=record.guidance_scale,
        guidance_until=record.guidance_trunc,
        negative_ids=checkpoint.tokenizer.encode(
            [record.negative_prompt], record.max_prompt_length
        ),
        adapter=adapter,
        backend=backend,
    )


def sample_in_batches(
    sampler: Sampler, prompt_ids: Tensor, draws: Draws, batch_size: int, given: Tensor | None = None
) -> Iterator[Tensor]:
    """One grid of codes a prompt, the same whatever the batch size."""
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
    """Write one numbered file a prompt, each with a JSON file of how it was made."""
    record = _as_requested(recorded, request, checkpoint.path)
    _warn_of_departures(recorded, record)
    checkpoint.decoder.check_size(record.num_frames, record.height, record.width)
    decoder = checkpoint.decoder.load(checkpoint.device)
    sampler = make_sampler(checkpoint, checkpoint.load(weights), record)

    prefix = motion_prefix(record.motion_score)
    prompts = [prefix + prompt for prompt in request.prompts]
    prompt_ids = checkpoint.tokenizer.encode(prompts, record.max_prompt_length)
    suffix = request.format or ("mp4" if sampler.grid[0] > 1 else "png")
    first = first_free_number(request.output)
    draws = Draws(request.seed, 0, range(len(prompts)))
    with progress_bar("sampling", len(prompts)) as advance:
        grids = sample_in_batches(sampler, prompt_ids, draws, request.batch_size)
        for index, (prompt, codes) in enumerate(zip(prompts, grids, strict=True)):
            path = request.output / f"{first + index:04d}.{suffix}"
            write_clip(path, decoder.clip(codes), request.fps)
            details = {"prompt": prompt, "seed": request.seed, "index": index}
            write_json(path.with_suffix(".json"), details | record.as_stored())
            advance(str(path))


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


def _as_requested(
    record: SamplingRecord, request: SampleRequest, path: MetricPath
) -> SamplingRecord:
    asked = {
        "num_inference_steps": request.steps,
        "guidance_scale": request.guidance,
        "negative_prompt": request.negative_prompt,
        "motion_score": request.motion,
        "num_frames": request.frames,
        "height": request.height,
        "width": request.width,
        "max_prompt_length": request.prompt_length,
    }
    given: dict = {name: value for name, value in asked.items() if value is not None}
    if record.times and request.steps and request.steps != len(record.times):
        given["times"] = path.times(request.steps)
    return dataclasses.replace(record, **given)


def _warn_of_departures(recorded: SamplingRecord, used: SamplingRecord) -> None:
    if recorded.student_mode == "baked" and used.guidance_scale > 1:
        log.warning(
            "Guidance would be applied twice: this student has the teacher's baked in, and "
            f"--guidance {used.guidance_scale:g} multiplies it. It is meant to run at 1."
        )
    elif recorded.student_mode and used.guidance_scale != recorded.guidance_scale:
        log.warning(f"This student was trained to run at guidance {recorded.guidance_scale:g}.")
    if recorded.is_distilled and used.num_inference_steps != recorded.num_inference_steps:
        log.warning(
            f"This student was trained for --steps {recorded.num_inference_steps}, "
            f"not {used.num_inference_steps}. More steps need not make it better."
        )
    if used.guidance_scale <= 1 and used.negative_prompt != recorded.negative_prompt:
        log.warning("--negative-prompt has no effect at guidance 1.")
