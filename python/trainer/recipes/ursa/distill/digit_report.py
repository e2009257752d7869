"""The demo's result: the three samplers against the real digits, as a table and a picture."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.io.files import write_json
from trainer.io.media import write_panels
from trainer.io.terminal import console, log, print_table, progress_bar
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring.scores import frechet_distance, within_group_variance
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.student import saved_student
from trainer.recipes.ursa.toys import digits
from trainer.runs.saved import SavedRun

_SAMPLES = 1000
_ROWS_SHOWN = 8


def report_on_digits(run: SavedRun[DistillSettings]) -> None:
    world = World.for_run(run.settings.training)
    if not world.is_leader:
        return
    dimo = run.settings.distill
    if (dimo.num_frames, dimo.height, dimo.width) != (1, 8, 8) or dimo.student_steps > 1:
        log.warning(
            "This comparison is for 8 × 8 digits in one step only. Try `python -m trainer eval`."
        )
        return
    real, real_labels = digits.load()
    labels = torch.arange(_SAMPLES) % len(digits.CAPTIONS)
    samples, steps = _draw_samples(run, world.device, labels)
    titles = {
        "teacher_many_steps": f"teacher, {steps} steps",
        "teacher_1_step": "teacher, 1 step",
        "student_1_step": "student, 1 step",
    }
    frechet = {name: frechet_distance(_pixels(s), _pixels(real)) for name, s in samples.items()}
    variance = {name: within_group_variance(_pixels(s), labels) for name, s in samples.items()}
    write_json(run.folder.evaluation, {"frechet": frechet, "variance": variance})

    panels = {titles[name]: _panel(codes, labels) for name, codes in samples.items()}
    panels = {"data": _panel(real, real_labels), **panels}
    picture = write_panels(run.folder.samples / "comparison", panels)

    print_table(
        ["", "Fréchet distance to the data", "variance within a caption"],
        [
            ["data", "", f"{within_group_variance(_pixels(real), real_labels):.2f}"],
            *([titles[name], f"{frechet[name]:.3f}", f"{variance[name]:.2f}"] for name in samples),
        ],
    )
    gap = frechet["teacher_1_step"] - frechet["teacher_many_steps"]
    if gap > 0:
        closed = (frechet["teacher_1_step"] - frechet["student_1_step"]) / gap
        kept = variance["student_1_step"] / variance["teacher_many_steps"]
        console.print(
            f"The student closes {closed:.0%} of the gap between 1 and {steps} steps, "
            f"with {kept:.0%} of the teacher's variance."
        )
    console.print(f"Picture: {picture}")


def _draw_samples(
    run: SavedRun[DistillSettings], device: torch.device, labels: Tensor
) -> tuple[dict[str, Tensor], int]:
    settings, dimo = run.settings, run.settings.distill
    student = saved_student(run).on(device)
    teacher, original = student.checkpoint, student.checkpoint.load()
    prompt_ids = teacher.tokenizer.encode(digits.CAPTIONS, dimo.max_prompt_length)
    usual = dimo.teacher_record(teacher.sampling.num_inference_steps)
    steps = settings.evaluation.teacher_steps or usual.num_inference_steps
    compared = {
        "teacher_many_steps": (original, replace(usual, num_inference_steps=steps)),
        "teacher_1_step": (original, replace(usual, num_inference_steps=1)),
        "student_1_step": (teacher.load(student.read), student.recorded),
    }
    backend = settings.training.loss_backend
    samplers = {name: Sampler.of(teacher, *how, backend=backend) for name, how in compared.items()}
    draws = Draws(settings.training.seed, 0, range(len(labels)))
    samples: dict[str, list[Tensor]] = {name: [] for name in samplers}
    with progress_bar("sampling", len(labels) * len(samplers)) as advance:
        for name, sampler in samplers.items():
            size = settings.evaluation.batch_size
            for codes in sampler.in_batches(prompt_ids[labels], draws, size):
                samples[name].append(codes.cpu())
                advance()
    stacked = {name: torch.stack(grids) for name, grids in samples.items()}
    return stacked, steps


def _pixels(codes: Tensor) -> Tensor:
    return codes.flatten(1) / (digits.LEVELS - 1)


def _panel(codes: Tensor, labels: Tensor) -> NDArray[np.uint8]:
    """Arrange samples with a column for each digit."""
    columns = [codes[labels == digit][:_ROWS_SHOWN] for digit in range(len(digits.CAPTIONS))]
    greys = (torch.stack(columns, dim=1) * 255 // (digits.LEVELS - 1)).byte()
    return greys[..., None].expand(*greys.shape, 3).numpy()
