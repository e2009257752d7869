"""A student against its many-step teacher, on prompts that it was not trained on."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.data.held_out import way_to_evaluate
from trainer.engine.recipe import SavedRun
from trainer.errors import UserError
from trainer.io.files import atomically, read_text, write_text
from trainer.io.terminal import WorkLeft, log
from trainer.io.weights import write_safetensors
from trainer.models.lora import WholeReader
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.generation import make_sampler
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring import scores
from trainer.models.ursa.scoring.comparison import Comparison, Scores
from trainer.models.ursa.scoring.frames import FrameJudge, open_image_model
from trainer.recipes.ursa.distill import sampling, student
from trainer.recipes.ursa.distill.pool import Pool
from trainer.recipes.ursa.distill.prompts import evaluation_ids, open_training_prompts
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.runs.folder import RunFolder

# Features are code vectors averaged over at most this many cells in time, height and width.
_CELLS = (4, 8, 8)
# Video with less than this share of the teacher's motion counts as frozen.
_FROZEN = 0.25
_PROMPTS_SHOWN, _SAMPLES_SHOWN = 4, 2
TEACHER_STAGE = "teacher evaluation"


@dataclass(frozen=True)
class Candidate:
    """A student's weights, by URSA's names, and how to sample them."""

    read: WholeReader
    record: SamplingRecord


class Evaluation:
    """Every set of samples has the same prompts. The teacher's are drawn once, and kept.

    For image-to-video, the other sets continue the first frames of the reference set.
    """

    def __init__(
        self,
        settings: DistillSettings,
        teacher: URSACheckpoint,
        student_record: SamplingRecord,
        folder: RunFolder,
        world: World,
    ) -> None:
        dimo, options = settings.distill, settings.evaluation
        self._settings, self.teacher, self._world = settings, teacher, world
        self._student = student_record
        self._vectors = teacher.path.vectors.cpu()
        self.prompt_ids = evaluation_ids(settings, teacher, options.max_prompts)
        # Each sample's prompt.
        self.groups = torch.arange(len(self.prompt_ids)).repeat_interleave(
            options.samples_per_prompt
        )
        self.teacher_steps = options.teacher_steps or sampling.teacher_steps(dimo, teacher)
        self._record = sampling.teacher_record(dimo, self.teacher_steps)
        basis = [teacher.fingerprint(), self._record.as_stored(), settings.training.seed]
        basis += [self.prompt_ids.tolist(), options.samples_per_prompt]
        basis += ["image to video"] * student_record.given_frames
        self.basis = hashlib.sha256(json.dumps(basis).encode()).hexdigest()[:16]
        self._folder = folder
        # By name: "reference", "many_steps" and "one_step".
        self.teacher_sets: dict[str, Tensor] = {}

    @property
    def given(self) -> Tensor | None:
        """Each sample's first frame, once there is a reference set to take them from."""
        reference = self.teacher_sets.get("reference")
        if reference is None or not self._student.given_frames:
            return None
        return reference[:, : self._student.given_frames]

    def draw_teacher(
        self, between_rounds: Callable[[], None] = lambda: None, work_left: WorkLeft | None = None
    ) -> None:
        """Draw what is missing of the teacher's sets, saving each round. The teacher then goes."""
        training, samples, many = self._settings.training, len(self.groups), self.teacher_steps
        self.basis = self._world.on_leader(self._claim_basis)
        load = cache(partial(self.teacher.load, compiled=training.compile))
        for name, steps, noise, left in [
            ("reference", many, 1, work_left and (lambda count: work_left(count + samples))),
            ("many_steps", many, 0, work_left),
            ("one_step", 1, 0, None),
        ]:
            path = self._kept(self.basis) / f"{name}.safetensors"
            codes = self._world.on_leader(partial(_read_codes, path))
            if len(codes) < samples:
                record = replace(self._record, num_inference_steps=steps)
                sampler = make_sampler(self.teacher, load(), record, backend=training.loss_backend)
                title = f"teacher, {name.replace('_', ' ')}"
                for grids in self._rounds(sampler, noise, title, len(codes), left):
                    codes = torch.cat([codes, grids])
                    self._world.on_leader(partial(_write_codes, path, codes))
                    between_rounds()
            self.teacher_sets[name] = codes

    def draw_student(self, sampler: Sampler) -> Tensor:
        return torch.cat(list(self._rounds(sampler, 0, "student")))

    def compare(self, codes: Tensor) -> Comparison:
        sets, reference = self.teacher_sets, self._features(self.teacher_sets["reference"])
        comparison = Comparison(
            teacher=self._score(sets["many_steps"], reference),
            teacher_at_one_step=self._score(sets["one_step"], reference),
            student=self._score(codes, reference),
            student_steps=self._student.num_inference_steps,
        )
        if (motion := comparison.kept().get("motion", 1.0)) < _FROZEN:
            log.warning(
                f"The student's videos are nearly frozen: they have {motion:.0%} of the teacher's "
                "motion. Try a lower student learning rate, or more distill.fake_rounds."
            )
        return comparison

    def side_by_side(self, codes: Tensor) -> dict[str, Tensor]:
        """A row for each of the first prompts."""
        sides = {"teacher": self.teacher_sets["many_steps"], "student": codes}
        return {
            title: grids.unflatten(0, (len(self.prompt_ids), -1))[:_PROMPTS_SHOWN, :_SAMPLES_SHOWN]
            for title, grids in sides.items()
        }

    def _kept(self, basis: str) -> Path:
        return self._folder.evaluations / f"teacher-{basis}"

    def _claim_basis(self) -> str:
        """Return the basis, or a longer one if its samples are those of a look-alike teacher.

        The basis is stored, and covers only some of the weights. The first teacher to use it
        therefore leaves a digest of them all beside its samples.
        """
        content, claim = (
            content_digest(self.teacher.weights),
            self._kept(self.basis) / "weights.txt",
        )
        if not claim.exists():
            write_text(claim, content)
        return self.basis if read_text(claim) == content else f"{self.basis}-{content[:16]}"

    def _rounds(
        self, sampler: Sampler, noise: int, title: str, done: int = 0, left: WorkLeft | None = None
    ) -> Iterator[Tensor]:
        draws = Draws(self._settings.training.seed, noise, range(done, len(self.groups)))
        ids, size = self.prompt_ids[self.groups], self._settings.evaluation.batch_size
        return sampling.sample_in_rounds(
            sampler, ids, draws, size, self._world, title, self.given, left
        )

    def _score(self, codes: Tensor, reference: Tensor) -> Scores:
        features, is_video = self._features(codes), codes.shape[1] > 1
        return Scores(
            frechet=scores.frechet_distance(features, reference),
            variance=scores.within_group_variance(features, self.groups),
            motion=fmean(scores.motion(self._vectors[grid]) for grid in codes)
            if is_video
            else None,
            code_entropy=float(scores.code_entropy(codes, len(self._vectors))),
            frame_kept=None if self.given is None else scores.frame_kept(codes, self.given),
        )

    def _features(self, codes: Tensor) -> Tensor:
        frames, rows, columns = map(min, codes.shape[1:], _CELLS)
        pooled = (
            F.adaptive_avg_pool3d(self._vectors[grid].movedim(-1, 0), (frames, rows, columns))
            for grid in codes
        )
        return torch.stack([cells.flatten() for cells in pooled])


def clips_compared(prompts: int) -> int:
    """Count the clips of one picture of the student beside its teacher."""
    return 2 * min(prompts, _PROMPTS_SHOWN) * _SAMPLES_SHOWN


def sample_saved(run: SavedRun[DistillSettings], world: World) -> tuple[Evaluation, Tensor]:
    return _sample(run.settings, *_open_saved(run, world), run.folder, world)


def evaluate_saved(run: SavedRun[DistillSettings], world: World) -> dict[str, Any]:
    teacher, candidate = _open_saved(run, world)
    title = f"Step {run.checkpoint.step}"
    return evaluate(run.settings, teacher, candidate, run.folder, world, title) | {
        "step": run.checkpoint.step,
        "ema": run.ema,
        "held_out": is_held_out(run.settings, run.folder, teacher),
    }


def evaluate(
    settings: DistillSettings,
    teacher: URSACheckpoint,
    candidate: Candidate,
    folder: RunFolder,
    world: World,
    title: str = "The student",
) -> dict[str, Any]:
    name = settings.evaluation.image_model
    # Before the sampling, so that a mistaken name costs no time.
    image_model = open_image_model(name, teacher) if name else None
    evaluation, codes = _sample(settings, teacher, candidate, folder, world)
    comparison = evaluation.compare(codes)
    if image_model:
        judge = FrameJudge(image_model, teacher, world)
        comparison = judge.extended(comparison, evaluation.teacher_sets, codes)
    comparison.print()
    log.info(f"{title}: {comparison.summary()}")
    return {
        **comparison.by_score(),
        "teacher_steps": evaluation.teacher_steps,
        "prompts": len(evaluation.prompt_ids),
        "samples": len(codes),
        **({"image_model": name} if name else {}),
    }


def is_held_out(settings: DistillSettings, folder: RunFolder, teacher: URSACheckpoint) -> bool:
    """Return whether the evaluation's prompts were kept out of training, and warn if not."""
    pool, advice = Pool(folder.path), "Give others with evaluation.data=FILE."
    if not settings.has_unseen_prompts:
        doubt = f"No prompts were held out, so the scores are on training prompts. {advice}"
    elif settings.distill.target_samples and (
        shared := pool.first_kept_for_evaluation(settings, teacher)
    ):
        doubt = f"{pool.file}, {shared} was trained on, and is a prompt for evaluation too. "
        doubt += advice
    elif pool.file.exists() and len(pool.captions()) < settings.distill.target_samples:
        doubt = f"{pool.file} is short or damaged, so what was trained on is not known."
    else:
        return True
    log.warning(doubt)
    return False


def _open_saved(run: SavedRun[DistillSettings], world: World) -> tuple[URSACheckpoint, Candidate]:
    settings = run.settings
    teacher = student.open_teacher(run, world.device, bool(settings.training.split_special_tokens))
    if settings.evaluation.holdout and not settings.evaluation.data:
        _check_same_holdout(run, teacher)
    record = sampling.student_record(settings.distill, teacher)
    return teacher, Candidate(student.reader(run, teacher), record)


def _sample(
    settings: DistillSettings,
    teacher: URSACheckpoint,
    candidate: Candidate,
    folder: RunFolder,
    world: World,
) -> tuple[Evaluation, Tensor]:
    """The teacher's sets and the student's. The two networks are never loaded together."""
    evaluation = Evaluation(settings, teacher, candidate.record, folder, world)
    evaluation.draw_teacher()
    training = settings.training
    network = teacher.load(candidate.read, compiled=training.compile)
    sampler = make_sampler(teacher, network, candidate.record, backend=training.loss_backend)
    return evaluation, evaluation.draw_student(sampler)


def _check_same_holdout(run: SavedRun[DistillSettings], teacher: URSACheckpoint) -> None:
    """Other data or another filter would hold out rows that the student was trained on."""
    state, allowed = (
        run.checkpoint.within("stream").values,
        run.settings.experiment.allow_changed_data,
    )
    with open_training_prompts(run.settings, teacher) as stream:
        try:
            stream.load_state_dict(state, allow_changed_data=allowed)
        except tokenstream.Error as error:
            raise UserError(
                f"The prompts that {run.folder.path} held out cannot be found: {error}\n"
                + way_to_evaluate(error)
            ) from None


def _read_codes(path: Path) -> Tensor:
    try:
        return load_file(path)["codes"].long()
    except (OSError, SafetensorError):  # It can always be drawn again.
        return torch.empty(0, dtype=torch.long)


def _write_codes(path: Path, codes: Tensor) -> None:
    with atomically(path) as draft:
        write_safetensors(draft, {"codes": codes.int()})
