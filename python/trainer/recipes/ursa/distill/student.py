"""A saved student: its weights by URSA's names, and its scores."""

from typing import Any

import torch
from torch import Tensor

from trainer.compute.world import World
from trainer.data.held_out import check_same_holdout
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models import lora
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.family import URSAModel
from trainer.models.ursa.scoring.evaluation import Evaluation
from trainer.recipes.ursa.base import open_base, saved_base
from trainer.recipes.ursa.distill.pool import Pool
from trainer.recipes.ursa.distill.prompts import evaluation_prompts, training_options
from trainer.recipes.ursa.distill.settings import DiMOSettings, DistillSettings
from trainer.recipes.ursa.distill.target import Target
from trainer.runs.folder import RunFolder
from trainer.runs.saved import SavedRun

Run = SavedRun[DistillSettings]


def saved_student(run: Run) -> URSAModel:
    """Open the student, with its temperature folded into its weights."""
    dimo, training = run.settings.distill, run.settings.training
    if not run.step_checkpoint:
        weights = run.folder.final / ("student_ema.pt" if run.ema else "student.pt")
        if run.ema and not weights.exists():
            raise UserError(f"{weights.parent} has no {weights.name}: training.ema_decay was 0.")
        checkpoint = URSACheckpoint(dimo.teacher_ckpt, torch.device("cpu"), weights=weights)
        return URSAModel(checkpoint, kernels=training, method=_method(dimo))
    teacher = saved_base(run)
    merged, temperature = _merged(run, teacher), dimo.temperature_after(run.checkpoint.step)

    def read(name: str) -> Tensor:
        return merged(name) / temperature if name == "lm_head.weight" else merged(name)

    return URSAModel(
        teacher, dimo.student_record(teacher.path.times), read, training, _method(dimo)
    )


def evaluation_of(
    settings: DistillSettings, teacher: URSACheckpoint, folder: RunFolder, world: World
) -> Evaluation:
    dimo, options = settings.distill, settings.evaluation
    record = dimo.student_record(teacher.path.times)
    prompts = evaluation_prompts(settings, teacher, options.max_prompts)
    return Evaluation(teacher, dimo, record, prompts, options, settings.training, folder, world)


def evaluate_student(run: Run, world: World) -> dict[str, Any]:
    settings, checkpoint, student = run.settings, run.step_checkpoint, saved_student(run)
    teacher = open_base(settings, world.device)
    uses_holdout = settings.evaluation.holdout and not settings.evaluation.data
    if checkpoint and uses_holdout:
        state, options = checkpoint.within("stream").values, training_options(settings, teacher)
        source, loader = settings.distill.prompt_source, settings.prompt_dataloader
        check_same_holdout(state, settings, source, loader, **options)
    title = f"Step {checkpoint.step}" if checkpoint else "The student"
    scores = evaluation_of(settings, teacher, run.folder, world).scores(student.read, title)
    held_out = _is_held_out(settings, Pool(run.folder.path), teacher)
    if checkpoint:
        return scores | {"step": checkpoint.step, "ema": run.ema, "held_out": held_out}
    # Only a checkpoint knows which rows were held out.
    known = None if held_out and uses_holdout else held_out
    return scores | {"weights": str(student.checkpoint.other_weights), "held_out": known}


def target_inputs(target: URSACheckpoint) -> dict[str, str]:
    return {
        "The run's target folder": target.fingerprint(),
        "The run's target network": content_digest(target.weights),
    }


def _method(dimo: DiMOSettings) -> str:
    if not dimo.target_samples:
        return f"distilled by DiMO from its teacher at guidance {dimo.teacher_scale:g}"
    return (
        f"distilled by {'pairing and ' * (dimo.pairing_steps > 0)}DiMO from a copy of its teacher, "
        f"fitted to {dimo.target_samples:,} of its samples at guidance {dimo.teacher_scale:g}"
    )


def _merged(run: Run, teacher: URSACheckpoint) -> lora.WholeReader:
    saved, dimo, base = run.weights("student"), run.settings.distill, teacher
    if not dimo.lora_rank:
        return saved.read
    if dimo.target_samples:
        base = Target(run.folder.path).open(teacher.device)
        run.check_inputs(target_inputs(base))
    return lora.merged(base.weights.read, saved.read, saved.names(), dimo.lora_scale)


def _is_held_out(settings: DistillSettings, pool: Pool, teacher: URSACheckpoint) -> bool:
    """Return whether the evaluation's prompts were kept out of training, and warn if not."""
    advice, size = "Give others with evaluation.data=FILE.", settings.distill.target_samples
    if not settings.evaluation.has_data:
        doubt = f"No prompts were held out, so the scores are on training prompts. {advice}"
    elif size and (shared := pool.first_kept_for_evaluation(settings, teacher)):
        doubt = f"{pool.file}, {shared} was trained on, and is a prompt for evaluation too. "
        doubt += advice
    elif pool.file.exists() and len(pool.captions()) < size:
        doubt = f"{pool.file} is short or damaged, so what was trained on is not known."
    else:
        return True
    log.warning(doubt)
    return False
