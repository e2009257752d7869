"""The distill recipe: its stages, updates and validation."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.data.streams import training_stream
from trainer.engine.budget import forecast_on
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Stages
from trainer.engine.validation import Report, ValidationSchedule
from trainer.io.terminal import log
from trainer.models.ursa.family import URSAModel, save_state_dict
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.scoring.comparison import shown, storable
from trainer.models.ursa.scoring.evaluation import TEACHER_STAGE
from trainer.models.ursa.scoring.frames import open_image_model
from trainer.models.ursa.scoring.scores import code_entropy
from trainer.recipes.ursa.base import PREVIEW_PROMPTS, URSARecipe
from trainer.recipes.ursa.distill import student
from trainer.recipes.ursa.distill.advice import advise, refuse_double_guidance
from trainer.recipes.ursa.distill.pool import PoolRows
from trainer.recipes.ursa.distill.prompts import (
    evaluation_prompts,
    scored_prompts,
    training_options,
)
from trainer.recipes.ursa.distill.rehearsal import is_worth_rehearsing, miniature
from trainer.recipes.ursa.distill.settings import DistillSettings
from trainer.recipes.ursa.distill.target import Target
from trainer.recipes.ursa.distill.update import Distiller, Teacher
from trainer.recipes.ursa.distill.workload import distillation_workload
from trainer.recipes.ursa.survey import check_motion_scores
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.folder import RunFolder
from trainer.runs.saved import SavedRun, Standing

# As a share of the teacher's.
_LEAST_VARIANCE = 0.5
_RETRY_DIVISOR = 10
_AGAINST_COLLAPSE = "Try a lower student learning rate, or more distill.fake_rounds."


class Distill(URSARecipe[DistillSettings]):
    def __init__(self, settings: DistillSettings, world: World) -> None:
        super().__init__(settings, world)
        dimo, loader, teacher = settings.distill, settings.prompt_dataloader, self._base
        teacher.decoder.check_size(dimo.num_frames, dimo.height, dimo.width)
        advise(settings, teacher)
        if settings.evaluation.image_model and settings.evaluates:
            open_image_model(settings.evaluation.image_model, teacher)  # Not only after training.
        self.stream = training_stream(
            dimo.prompt_source,
            loader,
            settings,
            world,
            dimo.batch_size_per_gpu,
            **training_options(settings, teacher),
        )
        if dimo.motion_column:
            check_motion_scores(dimo.prompt_source, loader, dimo.motion_column)
        self._preview_ids = evaluation_prompts(settings, teacher, PREVIEW_PROMPTS).ids
        self._first_entropy: float | None = None
        self._is_collapsed, self._updates = False, 0
        self._latest_score: str | None = None
        self.validation_schedule = replace(
            ValidationSchedule.throughout(settings.evaluation.every),
            ranks_start=True,
            patience=settings.evaluation.patience,
        )
        self.evaluates_at_end = settings.evaluates
        # What the three networks start from.
        self._source = teacher
        self._target = Target(settings.experiment.folder)
        if dimo.reuse and not (settings.experiment.resume and self._target.is_begun):
            Target(Path(dimo.reuse)).check_reusable()
        if dimo.target_samples and self._target.is_fitted:
            self._open_target()

    def run_stages(self, stages: Stages) -> None:
        settings = self._settings
        if not stages.is_begun:  # A run that has begun can no longer change its scale.
            refuse_double_guidance(settings.distill, self._base)
        forecast = forecast_on(stages.world, settings, self.workload)
        self.work_left = forecast.work_left_in_steps
        if stages.world.on_leader(lambda: is_worth_rehearsing(settings, forecast, stages)):
            stages.world.on_leader(
                partial(self._target.refuse_unsuitable_reuse, settings, self._base)
            )
            stages.rehearse(miniature(settings, stages.world.size), forecast.disk)
        if settings.distill.target_samples:
            if not stages.is_resumed:
                self._target.make(settings, self._base, stages, forecast)
            elif settings.distill.reuse:
                log.info("The run has its target already, so distill.reuse has no effect.")
            self._open_target()
            if stages.is_resumed and settings.distill.image_to_video:
                self._target.complete_pool(settings, self._base, stages, forecast)
        if settings.evaluation.every:
            self._evaluation = student.evaluation_of(
                settings, self._base, stages.folder, stages.world
            )
            stages.world.on_leader(stages.prepare_folder)
            self._evaluation.draw_teacher(
                stages.stop_if_asked, forecast.work_left_in(TEACHER_STAGE)
            )

    def build(self, engine: Engine) -> None:
        dimo, checkpoint = self._settings.distill, self._source
        teacher = Teacher(
            config=checkpoint.config,
            weights=checkpoint.weights.read,
            path=checkpoint.path,
            grid=checkpoint.decoder.config.grid(dimo.num_frames, dimo.height, dimo.width),
            negative_ids=self._base.tokenizer.encode(
                [dimo.negative_prompt], dimo.max_prompt_length
            ),
        )
        self._meter, self._folder = engine.meter, RunFolder(self._settings.experiment.folder)
        self._distiller = Distiller(self._settings, engine, teacher, self._pool_rows())

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> Tensor:
        """Return the prompts' ids."""
        batch, dimo = next(stream), self._settings.distill
        if not dimo.motion_column:
            return self._base.tokenizer.ids_of(batch)
        prompts = scored_prompts(dimo, self.stream, batch)
        return self._base.tokenizer.encode(prompts, dimo.max_prompt_length)

    def update(self, completed: int, batch: Tensor) -> None:
        self._distiller.update(completed, batch)
        self._updates = completed + 1
        assert self._distiller.previous is not None
        entropy = code_entropy(self._distiller.previous, len(self._source.path.vectors))
        self._meter.later(entropy, partial(self._watch_for_collapse, completed + 1))

    def validate(self, step: int) -> Report:
        evaluation = self._evaluation
        codes = evaluation.draw_student(self._sampler)
        comparison, equivalence = evaluation.compare(codes)
        scores, metrics = comparison.student, comparison.metrics()
        self._latest_score = f"distance {shown(scores, 'distance')}"
        headline = evaluation.headline(equivalence)
        log.info(f"Step {step}: {self._latest_score}. {headline}")
        if equivalence:
            names = ("equivalent_steps", "equivalent_steps_low", "equivalent_steps_high")
            metrics |= dict(zip(names, equivalence[:3], strict=True))
            self._latest_score = f"as {equivalence.steps:.0f} of {evaluation.teacher_steps} steps"
        variance = comparison.kept()["variance"]
        if variance < _LEAST_VARIANCE and step > self._settings.distill.pairing_steps:
            log.warning(
                f"Step {step}: the student may be collapsing. It has {variance:.0%} of the "
                f"teacher's variance. {_AGAINST_COLLAPSE}"
            )
        stem = self._folder.samples / f"versus-teacher-{step:06d}"
        picture = self._previewer.compare(stem, evaluation.side_by_side(codes), evaluation.prompts)
        return Report(
            metrics=metrics,
            pictures={"samples": picture} if picture else {},
            standing=Standing(
                step=step,
                distance=scores["distance"],
                error=storable(scores)["distance_error"],
                # Earlier releases ranked the same samples by their Fréchet distance.
                basis=f"{evaluation.basis}, by prompt",
                headline=headline,
            ),
        )

    def retry(self, best: int, failed: int) -> dict[str, object]:
        settings, dimo = self._settings, self._settings.distill
        options, rates = settings.evaluation, {}
        # The rates of the stages in which the worse evaluations fell.
        if failed - options.every * (options.patience - 1) <= dimo.pairing_steps:
            rates["distill.pairing_lr"] = dimo.pairing_lr
        if failed > dimo.pairing_steps:
            rates["optimizer_student.params.lr"] = settings.optimizer_student.params.lr
        changes: dict[str, object] = {
            key: f"{rate / _RETRY_DIVISOR:.3g}" for key, rate in rates.items()
        }
        if not best and dimo.target_samples:
            changes["distill.reuse"] = settings.experiment.folder
        return changes

    def progress_note(self, metrics: Mapping[str, float]) -> str:
        """Show a score, not the loss, which starts at zero and rises as the aux departs."""
        return self._latest_score or f"code entropy {metrics['code_entropy']:.3g}"

    def state(self) -> State:
        previous = self._distiller.previous
        tensors = {} if previous is None else {"previous": previous}
        return State(tensors, {"first_entropy": self._first_entropy})

    def restore(self, saved: Checkpoint) -> None:
        self._distiller.previous = saved.read("previous").to(self._base.device)
        self._first_entropy, self._updates = saved.values["first_entropy"], saved.step

    def preview(self, stem: Path) -> None:
        ids, given, seed = self._preview_ids, None, self._settings.training.seed
        if self._settings.distill.image_to_video:
            ids, given = self._distiller.beginnings(Draws(seed, 0, range(PREVIEW_PROMPTS)))
        self._previewer.write(stem, self._sampler, ids, seed, given)

    @classmethod
    def model(cls, run: SavedRun[DistillSettings]) -> URSAModel:
        return student.saved_student(run)

    @classmethod
    def write_final(cls, run: SavedRun[DistillSettings], folder: Path) -> None:
        """Write only the student's own weights and its record."""
        model = cls.model(run)
        save_state_dict(model.state_dict(), folder / "student.pt")
        if run.settings.training.ema_decay:
            save_state_dict(
                cls.model(replace(run, ema=True)).state_dict(), folder / "student_ema.pt"
            )
        model.recorded.write(folder)

    @classmethod
    def evaluate(cls, run: SavedRun[DistillSettings], world: World) -> dict[str, Any]:
        return student.evaluate_student(run, world)

    @classmethod
    def workload(cls, settings: DistillSettings, cluster: Cluster) -> Workload:
        return distillation_workload(settings, cluster)

    @property
    def _sampler(self) -> Sampler:
        temperature = self._settings.distill.temperature_after(self._updates)
        return replace(self._distiller.sampler, temperature=temperature)

    def _open_target(self) -> None:
        self._source = self._target.open(self._base.device)
        self.inputs = {**self.inputs} | student.target_inputs(self._source)

    def _pool_rows(self) -> PoolRows:
        dimo, encode = self._settings.distill, self._base.tokenizer.encode
        return PoolRows(
            self._target.pool,
            lambda texts: encode(texts, dimo.max_prompt_length, dimo.pool_motion_score),
        )

    def _watch_for_collapse(self, step: int, entropy: float) -> None:
        self._meter.set("code_entropy", entropy)
        if self._first_entropy is None:
            self._first_entropy = entropy
        was_collapsed = self._is_collapsed
        self._is_collapsed = (
            entropy < self._settings.distill.collapse_warn_frac * self._first_entropy
        )
        if self._is_collapsed and not was_collapsed:
            log.warning(
                f"Step {step}: the student may be collapsing. The entropy of its codes is "
                f"{entropy:.3g}, down from {self._first_entropy:.3g} (distill.collapse_warn_frac). "
                f"{_AGAINST_COLLAPSE}"
            )
