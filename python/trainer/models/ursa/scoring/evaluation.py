"""Comparing a student with its many-step teacher, on prompts that it was not trained on."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.config.settings import ScoringSettings
from trainer.io.files import atomically, read_text, write_text
from trainer.io.terminal import WorkLeft, log
from trainer.io.weights import write_safetensors
from trainer.models.lora import WholeReader
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.prompts import Prompts
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring import scores
from trainer.models.ursa.scoring.comparison import Comparison, Scores
from trainer.models.ursa.scoring.frames import FrameJudge, open_image_model
from trainer.models.ursa.settings import SamplingRecord, SamplingSettings, ScoreSettings
from trainer.models.ursa.transformer import URSA
from trainer.runs import migrations
from trainer.runs.folder import RunFolder

# Features are code vectors averaged over at most this many cells in time, height and width.
_CELLS = (4, 8, 8)
# Video with less than this share of the teacher's motion counts as frozen.
_FROZEN = 0.25
_PROMPTS_SHOWN, _SAMPLES_SHOWN = 4, 2
TEACHER_STAGE = "teacher evaluation"


class Evaluation:
    """Draws and compares sets of samples, all of the same prompts. The teacher's are kept.

    For image-to-video, the other sets continue the first frames of the reference set.
    """

    def __init__(
        self,
        teacher: URSACheckpoint,
        sampling: SamplingSettings,
        student_record: SamplingRecord,
        prompts: Prompts,
        options: ScoreSettings,
        training: ScoringSettings,
        folder: RunFolder,
        world: World,
    ) -> None:
        self.teacher, self._student = teacher, student_record
        self.prompts, self.prompt_ids = prompts
        self._options, self._training, self._folder, self._world = options, training, folder, world
        self._vectors = teacher.path.vectors.cpu()
        # Each sample's prompt.
        self.groups = torch.arange(len(prompts.ids)).repeat_interleave(options.samples_per_prompt)
        usual = sampling.teacher_record(teacher.sampling.num_inference_steps)
        self.teacher_steps = options.teacher_steps or usual.num_inference_steps
        self._record = replace(usual, num_inference_steps=self.teacher_steps)
        hashed = migrations.sampling_as_hashed(self._record.as_stored())
        basis = [teacher.fingerprint(), hashed, training.seed]
        basis += [prompts.ids.tolist(), options.samples_per_prompt]
        basis += ["image to video"] * student_record.given_frames
        self.basis = hashlib.sha256(json.dumps(basis).encode()).hexdigest()[:16]
        # By name: "reference", "many_steps" and "one_step".
        self.teacher_sets: dict[str, Tensor] = {}

    def scores(self, student: WholeReader, title: str) -> dict[str, Any]:
        """Compare a student's weights with the teacher, and return the content of `eval.json`."""
        name = self._options.image_model
        # Before the sampling, so that a mistaken name costs no time.
        image_model = open_image_model(name, self.teacher) if name else None
        comparison = self.compare(codes := self.draw_all(student))
        by_score = comparison.by_score()
        if image_model:
            judge, kept = FrameJudge(image_model, self.teacher, self._world), self.teacher_sets
            drawn = (kept["many_steps"], kept["one_step"], codes)
            sets = dict(zip(by_score["frechet"], drawn, strict=True))
            for sampler, judged in judge.scores(self.prompts, kept["reference"], sets).items():
                log.info(f"{sampler}: {', '.join(f'{k} {v:.4g}' for k, v in judged.items())}")
                for score, value in judged.items():
                    by_score.setdefault(score, {})[sampler] = value
        comparison.print()
        log.info(f"{title}: {comparison.summary()}")
        return {
            **by_score,
            "teacher_steps": self.teacher_steps,
            "prompts": len(self.prompt_ids),
            "samples": len(codes),
            **({"image_model": name} if name else {}),
        }

    def draw_all(self, student: WholeReader) -> Tensor:
        """Draw the teacher's sets, and return the student's. Only one network is loaded at once."""
        self.draw_teacher()
        network = self.teacher.load(student, compiled=self._training.compile)
        return self.draw_student(self._sampler(network, self._student))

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
        """Draw what is missing of the teacher's sets, saving after each round."""
        samples, many = len(self.groups), self.teacher_steps
        self.basis = self._world.on_leader(self._claim_basis)
        load = cache(partial(self.teacher.load, compiled=self._training.compile))
        for name, steps, noise, left in [
            ("reference", many, 1, work_left and (lambda count: work_left(count + samples))),
            ("many_steps", many, 0, work_left),
            ("one_step", 1, 0, None),
        ]:
            path = self._kept(self.basis) / f"{name}.safetensors"
            codes = self._world.on_leader(partial(_read_codes, path))
            if len(codes) < samples:
                sampler = self._sampler(load(), replace(self._record, num_inference_steps=steps))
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
        """Return the teacher's and the student's grids, in a row for each of the first prompts."""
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

    def _sampler(self, network: URSA, record: SamplingRecord) -> Sampler:
        return Sampler.of(self.teacher, network, record, backend=self._training.loss_backend)

    def _rounds(
        self, sampler: Sampler, noise: int, title: str, done: int = 0, left: WorkLeft | None = None
    ) -> Iterator[Tensor]:
        draws = Draws(self._training.seed, noise, range(done, len(self.groups)))
        ids, size = self.prompt_ids[self.groups], self._options.batch_size
        return sampler.on_ranks(ids, draws, size, self._world, title, self.given, left)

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


def _read_codes(path: Path) -> Tensor:
    try:
        return load_file(path)["codes"].long()
    except (OSError, SafetensorError):  # It can always be drawn again.
        return torch.empty(0, dtype=torch.long)


def _write_codes(path: Path, codes: Tensor) -> None:
    with atomically(path) as draft:
        write_safetensors(draft, {"codes": codes.int()})
