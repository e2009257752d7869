"""A student against its many-step teacher, on prompts that it was not trained on."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import tokenstream
from trainer.draws import Draws
from trainer.engine.data import open_stream, token_ids
from trainer.engine.recipe import SavedRun
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.generate import make_sampler, sample_in_batches
from trainer.models.ursa.sampler import Sampler
from trainer.recipes.distill import student
from trainer.recipes.distill.prompts import encoding_options, training_options
from trainer.recipes.distill.scores import code_entropy, frechet_distance, within_group_variance
from trainer.recipes.distill.settings import DistillSettings
from trainer.terminal import log, print_table, progress_bar

# Features are code vectors averaged over at most this many cells in time, height and width.
_CELLS = (4, 8, 8)


def has_unseen_prompts(settings: DistillSettings) -> bool:
    return bool(settings.evaluation.prompts or settings.prompt_dataloader.holdout)


def prompt_ids(settings: DistillSettings, teacher: URSACheckpoint, count: int) -> Tensor:
    """Up to `count` prompts, always the same ones, and unseen if the run has any such."""
    dimo, loader = settings.distill, settings.prompt_dataloader
    source, options = dimo.prompt_source, {}
    if settings.evaluation.prompts:
        source, loader = settings.evaluation.prompts, dataclasses.replace(loader, filter=None)
    elif loader.holdout:
        options = {"holdout": loader.holdout, "split": "holdout"}
    with open_stream(
        source,
        loader,
        batch_size=count,
        epochs=None,
        **encoding_options(settings, teacher),
        **options,
    ) as stream:
        return token_ids(next(stream))[: stream.num_rows]


def samplers(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> dict[str, Sampler]:
    """The three that are compared, by their names in `eval.json`."""
    settings, backend = run.settings, run.settings.training.loss_backend
    record = student.sampling_record(settings)
    distilled = teacher.load(student.reader(run, teacher))
    one_step = dataclasses.replace(
        make_sampler(teacher, teacher.load(), record, backend=backend),
        guidance=settings.distill.teacher_scale,
    )
    steps = settings.evaluation.teacher_steps or teacher.sampling.num_inference_steps
    return {
        "teacher_many_steps": dataclasses.replace(one_step, steps=steps),
        "teacher_1_step": one_step,
        "student_1_step": make_sampler(teacher, distilled, record, backend=backend),
    }


def compare_with_teacher(run: SavedRun[DistillSettings], world: World) -> dict[str, Any]:
    """Distances are to a second set from the many-step teacher, whose own row is thus the noise."""
    settings, options = run.settings, run.settings.evaluation
    if not has_unseen_prompts(settings):
        log.warning(
            "No prompts were held out, so these scores are on training prompts. "
            "Give others with evaluation.prompts=FILE."
        )
    teacher = student.open_teacher(run, world.device)
    if settings.prompt_dataloader.holdout and not options.prompts:
        _check_same_holdout(run, teacher)
    prompts = prompt_ids(settings, teacher, options.max_prompts)
    groups = torch.arange(len(prompts)).repeat_interleave(options.samples_per_prompt)
    compared = samplers(run, teacher)
    mine = range(
        len(groups) * world.rank // world.size, len(groups) * (world.rank + 1) // world.size
    )

    def sample(name: str, sampler: Sampler, repetition: int) -> Tensor:
        draws, grids = Draws(settings.training.seed, repetition, mine), []
        with progress_bar(name, len(mine)) as advance:
            ids = prompts[groups[mine.start : mine.stop]]
            for codes in sample_in_batches(sampler, ids, draws, options.batch_size):
                grids.append(codes.cpu().clone())
                advance()
        return torch.stack([codes for part in world.gather(grids) for codes in part])

    vectors = teacher.path.vectors.cpu()
    reference = _features(sample("reference", compared["teacher_many_steps"], 1), vectors)
    scores: dict[str, dict[str, float]] = {"frechet": {}, "variance": {}, "code_entropy": {}}
    for name, sampler in compared.items():
        codes = sample(name, sampler, 0)
        features = _features(codes, vectors)
        scores["frechet"][name] = frechet_distance(features, reference)
        scores["variance"][name] = within_group_variance(features, groups)
        scores["code_entropy"][name] = code_entropy(codes)
    print_table(
        ["", "Fréchet distance", "variance within a prompt", "code entropy"],
        ([name, *(f"{score[name]:.4g}" for score in scores.values())] for name in compared),
    )
    return {
        **scores,
        "step": run.checkpoint.step,
        "ema": run.ema,
        "teacher_steps": compared["teacher_many_steps"].steps,
        "prompts": len(prompts),
        "samples": len(groups),
        "held_out": has_unseen_prompts(settings),
    }


def _check_same_holdout(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> None:
    """Other data or another filter would hold out rows that the student was trained on."""
    dimo, loader = run.settings.distill, run.settings.prompt_dataloader
    with open_stream(
        dimo.prompt_source,
        loader,
        batch_size=1,
        epochs=None,
        seed=run.settings.training.seed,
        **training_options(run.settings, teacher),
    ) as stream:
        try:
            stream.load_state_dict(run.checkpoint.within("stream").values)
        except tokenstream.Error as error:
            raise UserError(
                f"The prompts that {run.folder.path} held out cannot be found: {error}\n"
                "Put the data back, or give other prompts with evaluation.prompts=FILE."
            ) from None


def _features(codes: Tensor, vectors: Tensor) -> Tensor:
    frames, rows, columns = map(min, codes.shape[1:], _CELLS)
    pooled = (
        F.adaptive_avg_pool3d(vectors[grid].movedim(-1, 0), (frames, rows, columns))
        for grid in codes
    )
    return torch.stack([cells.flatten() for cells in pooled])
