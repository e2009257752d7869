"""Comparing a student with its many-step teacher, on prompts that it was not trained on."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.config.settings import ScoringSettings
from trainer.errors import UserError
from trainer.io.files import atomically, read_text, write_text
from trainer.io.terminal import WorkLeft, log, print_table
from trainer.io.weights import write_safetensors
from trainer.models.lora import WholeReader
from trainer.models.pretrained import content_digest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.prompts import Prompts
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring import scores
from trainer.models.ursa.scoring.comparison import Comparison, Scores, shown, storable
from trainer.models.ursa.scoring.distance import FEWEST_PROMPTS, Distance, Features, features_of
from trainer.models.ursa.scoring.frames import FrameJudge, open_image_model
from trainer.models.ursa.scoring.ladder import Equivalence, Ladder, rungs
from trainer.models.ursa.settings import SamplingRecord, SamplingSettings, ScoreSettings
from trainer.models.ursa.transformer import URSA
from trainer.runs import migrations
from trainer.runs.folder import RunFolder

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
        # The names of the sets that are scored, by rising steps.
        self._rungs = {steps: f"steps_{steps}" for steps in rungs(self.teacher_steps)}
        self._rungs |= {1: "one_step", self.teacher_steps: "many_steps"}
        # By those names, and "reference".
        self.teacher_sets: dict[str, Tensor] = {}

    def scores(self, student: WholeReader, title: str) -> dict[str, Any]:
        """Compare a student's weights with the teacher, and return the content of `eval.json`."""
        name = self._options.image_model
        # Before the sampling, so that a mistaken name costs no time.
        image_model = open_image_model(name, self.teacher) if name else None
        comparison, equivalence = self.compare(codes := self.draw_all(student))
        if image_model:
            judge, kept = FrameJudge(image_model, self.teacher, self._world), self.teacher_sets
            drawn = (kept["many_steps"], kept["one_step"], codes)
            comparison = comparison.extended(*judge.scores(self.prompts, kept["reference"], drawn))
        comparison.print()
        headline = self.headline(equivalence)
        log.info(f"{title}: {headline} It has {comparison.kept_in_words()}.")
        passes = equivalence and {
            "teacher_passes": self._passes(round(equivalence.steps)),
            "student_passes": self._student.passes(self.teacher.path.times),
        }
        return {
            "headline": headline,
            "equivalent_steps": equivalence and passes and equivalence._asdict() | passes,
            **comparison.by_score(),
            **self._about_the_teacher(),
            **({"image_model": name} if name else {}),
        }

    def teacher_scores(self) -> dict[str, Any]:
        """Score the teacher alone at each rung, and return the content of `eval.json`."""
        if len(self.prompts) < FEWEST_PROMPTS:
            raise UserError(f"A ladder needs {FEWEST_PROMPTS} prompts or more, for its errors.")
        self.draw_teacher()
        distances, enough = self._ladder.distances, self._ladder.enough_steps()
        names = list(distances[1].estimates())
        print_table(
            ["steps", "passes", *names],
            (
                [str(steps), str(self._passes(steps)), *(shown(rung.scores(), n) for n in names)]
                for steps, rung in distances.items()
            ),
        )
        headline = (
            f"On {len(self.prompts)} prompts, no score tells this teacher at {_steps(enough)} from "
            f"itself at {self.teacher_steps}. More prompts show smaller differences."
        )
        if enough == self.teacher_steps:
            headline = (
                f"The ladder gives no reason to take fewer than this teacher's {_steps(enough)}."
            )
        log.info(f"{headline} distill.pool_steps sets the steps of a pool.")
        return {"headline": headline, "enough_steps": enough, **self._about_the_teacher()}

    def draw_all(self, student: WholeReader) -> Tensor:
        """Draw the teacher's sets, and return the student's. Only one network is loaded at once."""
        self.draw_teacher()
        network = self.teacher.load(student, compiled=self._training.compile)
        return self.draw_student(self._sampler(network, self._student))

    @property
    def given(self) -> Tensor | None:
        """Each sample's given first frame, taken from the reference set once that is drawn."""
        reference = self.teacher_sets.get("reference")
        if reference is None or not self._student.given_frames:
            return None
        return reference[:, : self._student.given_frames]

    def draw_teacher(
        self, between_rounds: Callable[[], None] = lambda: None, work_left: WorkLeft | None = None
    ) -> None:
        """Draw what is missing of the teacher's sets, saving after each round."""
        self.basis = self._world.on_leader(self._claim_basis)
        load = cache(partial(self.teacher.load, compiled=self._training.compile))
        # The reference comes first, since it gives the others their first frames.
        sets = [("reference", self.teacher_steps), *((n, s) for s, n in self._rungs.items())]
        costs, samples = [self._passes(steps) for _, steps in sets], len(self.groups)
        for number, (name, steps) in enumerate(sets):
            later = samples * sum(costs[number + 1 :])
            left = work_left and partial(_work_left, work_left, costs[number], later, costs[0])
            path = self._kept(self.basis) / f"{name}.safetensors"
            codes = self._world.on_leader(partial(_read_codes, path))
            if len(codes) < samples:
                sampler = self._sampler(load(), self._at(steps))
                title = f"teacher, {'reference' if name == 'reference' else _steps(steps)}"
                noise = int(name == "reference")
                for grids in self._rounds(sampler, noise, title, len(codes), left):
                    codes = torch.cat([codes, grids])
                    self._world.on_leader(partial(_write_codes, path, codes))
                    between_rounds()
            self.teacher_sets[name] = codes
        self.teacher_sets.setdefault("one_step", codes)  # A teacher of one step has a single rung.

    def draw_student(self, sampler: Sampler) -> Tensor:
        return torch.cat(list(self._rounds(sampler, 0, "student")))

    def compare(self, codes: Tensor) -> tuple[Comparison, Equivalence | None]:
        """Score a student's set, and place it on the teacher's ladder."""
        student, distance = self._score(codes)
        comparison = Comparison(
            teacher=self._teacher_scores[self.teacher_steps][0],
            teacher_at_one_step=self._teacher_scores[1][0],
            student=student,
            student_steps=self._student.num_inference_steps,
        )
        if (motion := comparison.kept().get("motion", 1.0)) < _FROZEN:
            log.warning(
                f"The student's videos are nearly frozen: they have {motion:.0%} of the teacher's "
                "motion. Try a lower student learning rate, or more distill.fake_rounds."
            )
        return comparison, self._ladder.equivalence(distance)

    def headline(self, equivalence: Equivalence | None) -> str:
        full = self.teacher_steps
        if equivalence is None:
            return (
                f"No score tells the teacher at 1 step from itself at {full}, so they cannot place "
                "this student. Raise evaluation.max_prompts."
            )
        steps, low, high = map(round, equivalence[:3])
        verdict = (
            "equals its teacher at about" if equivalence.steps > 1 else "is at most its teacher at"
        )
        return (
            f"This student {verdict} {_steps(steps)} of {full} ({low} to {high}), by "
            f"{equivalence.score}, its worst score. Passes per sample: "
            f"{self._student.passes(self.teacher.path.times)}, against the teacher's "
            f"{self._passes(steps)} there and {self._passes(full)} in full."
        )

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

    def _at(self, steps: int) -> SamplingRecord:
        return replace(self._record, num_inference_steps=steps)

    def _passes(self, steps: int) -> int:
        return self._at(steps).passes(self.teacher.path.times)

    def _about_the_teacher(self) -> dict[str, Any]:
        return {
            "ladder": [
                {"steps": steps, "passes": self._passes(steps), **storable(scores)}
                for steps, (scores, _) in self._teacher_scores.items()
            ],
            "teacher_steps": self.teacher_steps,
            "prompts": len(self.prompts),
            "samples": len(self.groups),
        }

    @cached_property
    def _reference(self) -> Features:
        return features_of(self.teacher_sets["reference"], self._vectors)

    @cached_property
    def _teacher_scores(self) -> dict[int, tuple[Scores, Distance]]:
        return {steps: self._score(self.teacher_sets[name]) for steps, name in self._rungs.items()}

    @property
    def _ladder(self) -> Ladder:
        return Ladder({steps: distance for steps, (_, distance) in self._teacher_scores.items()})

    def _score(self, codes: Tensor) -> tuple[Scores, Distance]:
        features, given = features_of(codes, self._vectors), self.given
        distance = Distance.between(features, self._reference, len(self.prompts), given is not None)
        found = distance.scores() | {
            "frechet": scores.frechet_distance(features["cells"], self._reference["cells"]),
            "variance": scores.within_group_variance(features["cells"], self.groups),
        }
        if codes.shape[1] > 1:
            found["motion"] = fmean(scores.motion(self._vectors[grid]) for grid in codes)
        found["code_entropy"] = float(scores.code_entropy(codes, len(self._vectors)))
        if given is not None:
            found["frame_kept"] = scores.frame_kept(codes, given)
        return found, distance


def clips_compared(prompts: int) -> int:
    """Count the clips of one picture of the student beside its teacher."""
    return 2 * min(prompts, _PROMPTS_SHOWN) * _SAMPLES_SHOWN


def _steps(count: int) -> str:
    return f"{count} step{'s' * (count > 1)}"


def _work_left(of_stage: WorkLeft, cost: int, later: int, unit: int, samples: float) -> float:
    """Convert a set's remaining samples, and `later` passes, to samples of `unit` passes."""
    return of_stage((samples * cost + later) / unit)


def _read_codes(path: Path) -> Tensor:
    try:
        return load_file(path)["codes"].long()
    except (OSError, SafetensorError):  # It can always be drawn again.
        return torch.empty(0, dtype=torch.long)


def _write_codes(path: Path, codes: Tensor) -> None:
    with atomically(path) as draft:
        write_safetensors(draft, {"codes": codes.int()})
