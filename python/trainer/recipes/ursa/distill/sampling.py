"""How a run's teacher and student are sampled, with the work shared among the ranks."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.io.terminal import WorkLeft, progress_bar
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.sampler import Sampler
from trainer.recipes.ursa.distill.settings import DiMOSettings


def teacher_record(dimo: DiMOSettings, steps: int) -> SamplingRecord:
    return SamplingRecord(
        guidance_scale=dimo.teacher_scale,
        guidance_trunc=dimo.teacher_cfg_trunc,
        num_inference_steps=steps,
        negative_prompt=dimo.negative_prompt,
        motion_score=dimo.motion_score,
        num_frames=dimo.num_frames,
        height=dimo.height,
        width=dimo.width,
        max_prompt_length=dimo.max_prompt_length,
    )


def teacher_steps(dimo: DiMOSettings, teacher: URSACheckpoint) -> int:
    return dimo.teacher_steps or teacher.sampling.num_inference_steps


def student_record(dimo: DiMOSettings, teacher: URSACheckpoint) -> SamplingRecord:
    steps, trained = dimo.student_steps, dimo.of_updates()
    return dataclasses.replace(
        teacher_record(dimo, steps),
        guidance_scale=trained.student_scale,
        student_mode=trained.student_mode if dimo.teacher_scale > 1 else "guided",
        times=teacher.path.times(steps) if steps > 1 else None,
        given_frames=int(dimo.image_to_video),
    )


def sample_in_rounds(
    sampler: Sampler,
    prompt_ids: Tensor,
    draws: Draws,
    batch_size: int,
    world: World,
    title: str,
    given: Tensor | None = None,
    work_left: WorkLeft | None = None,
) -> Iterator[Tensor]:
    """Yield the grids of `draws.samples`, which index `prompt_ids` and `given`, on every rank."""
    wanted = draws.samples
    with progress_bar(title, wanted.stop, wanted.start, work_left) as advance:
        for start in range(0, len(wanted), batch_size * world.size):
            batches = [
                wanted[first : first + batch_size]
                for first in range(start, len(wanted), batch_size)[: world.size]
            ]
            # A rank with nothing left repeats a batch: a sharded network needs all of them.
            mine = batches[min(world.rank, len(batches) - 1)]
            rows = slice(mine.start, mine.stop)
            frames = None if given is None else given[rows]
            codes = sampler.sample(
                prompt_ids[rows], dataclasses.replace(draws, samples=mine), frames
            )
            grids = torch.cat(world.gather(codes.cpu())[: len(batches)])
            advance(count=len(grids))
            yield grids
