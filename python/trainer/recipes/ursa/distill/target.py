"""The target: a copy of the teacher that was fitted to the teacher's own guided samples.

A guided prediction is the posterior of no distribution, so no student can match it. The target is
a true posterior with the guidance inside it. Its fit is an ordinary `denoise` run in `RUN/target`.
"""

import dataclasses
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.config import schema
from trainer.config.settings import (
    ExperimentSettings,
    LoaderSettings,
    PeriodicEvaluationSettings,
    ScheduleParameters,
    ScheduleSettings,
)
from trainer.engine.budget import Forecast
from trainer.engine.recipe import Stages
from trainer.errors import UserError
from trainer.io.files import atomically, digest
from trainer.io.terminal import log
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.recipes.ursa.denoise.recipe import Denoise
from trainer.recipes.ursa.denoise.settings import DenoiseSettings, GuideSettings, ObjectiveSettings
from trainer.recipes.ursa.distill.pool import Pool
from trainer.recipes.ursa.distill.prompts import pool_captions
from trainer.recipes.ursa.distill.settings import (
    TARGET_RECORD,
    WARMUP_SHARE,
    DiMOSettings,
    DistillSettings,
)
from trainer.runs import migrations
from trainer.runs.folder import RunFolder

_SHAPE_THE_POOL = (
    "num_frames",
    "height",
    "width",
    "max_prompt_length",
    "negative_prompt",
    "motion_score",
    "motion_column",
    "enable_teacher_cfg",
    "teacher_cfg_scale",
    "teacher_cfg_trunc",
    "pool_steps",
)
_FINGERPRINTS = {
    "teacher_ckpt": "other weights or configs",
    "teacher_content": "other weights",
    "tokenizer": "another tokenizer",
}
_SIZE = "target_samples"
_SHAPE_THE_FIT = (
    *(_SIZE, "target_steps", "target_lr", "target_kl_share"),
    *("lora_rank", "lora_alpha", "image_to_video"),
)
_SHARED_WITH_THE_FIT = (
    "batch_size_per_gpu",
    "max_prompt_length",
    "grad_clip",
    "lora_rank",
    "lora_alpha",
)
_SAVING_AND_LOGGING = (
    *("save_every", "save_every_minutes", "save_optimizer_state", "save_scheduler_state"),
    *("log_every", "tensorboard", "wandb_project"),
)
_ELSEWHERE = "target-checkpoints"


@dataclasses.dataclass(frozen=True)
class _Origin:
    """The settings that a run's pool and target are made with. It is kept in `target.json`."""

    pool: dict[str, Any]
    fit: dict[str, Any]
    # A digest of the seed and the captions. Another run's pool may differ in them.
    rows: str
    reuse: str | None

    @classmethod
    def of(cls, settings: DistillSettings, teacher: URSACheckpoint) -> "_Origin":
        dimo = settings.distill
        pool = {name: getattr(dimo, name) for name in _SHAPE_THE_POOL}
        pool |= {
            "teacher_ckpt": teacher.fingerprint(),
            "teacher_content": teacher.content_digest(),
            "tokenizer": teacher.tokenizer.fingerprint(),
        }
        if not dimo.pool_steps:
            pool["teacher_steps"] = dimo.teacher_steps or teacher.sampling.num_inference_steps
        rows = digest([settings.training.seed, pool_captions(settings, teacher)])
        return cls(pool, _fit_of(dimo), rows, dimo.reuse)

    @classmethod
    def read(cls, path: Path) -> "_Origin":
        return cls(**migrations.TARGET.read(path))

    def write(self, path: Path) -> None:
        migrations.TARGET.write(path, dataclasses.asdict(self))


class Target:
    """A run's pool and target, in whatever state they are."""

    def __init__(self, run: Path) -> None:
        self._run, self._origin = run, run / TARGET_RECORD
        self.pool, self._fit = Pool(run), RunFolder(run / "target")

    @property
    def is_begun(self) -> bool:
        return self._origin.exists()

    @property
    def is_fitted(self) -> bool:
        return self._fit.final.is_dir()

    def open(self, device: torch.device) -> URSACheckpoint:
        if not self.is_fitted:
            raise UserError(f"{self._fit.final} is gone, and the run's student rests on it.")
        return URSACheckpoint(self._fit.final, device)

    @property
    def is_reusable(self) -> bool:
        return self.is_begun and self.pool.file.exists()

    def check_reusable(self) -> None:
        if not self.is_reusable:
            raise UserError(f"distill.reuse: {self._run} is not a run with a finished pool.")

    def offer_to(self, dimo: DiMOSettings) -> tuple[int, bool]:
        """Return how many samples another run can take from this one, and whether the target."""
        if not self.is_reusable:
            return 0, False
        fit = _Origin.read(self._origin).fit
        has_target = self.is_fitted and not _changes(fit, _fit_of(dimo))
        return min(fit[_SIZE], dimo.target_samples), has_target

    def make(
        self, settings: DistillSettings, teacher: URSACheckpoint, stages: Stages, forecast: Forecast
    ) -> None:
        world = stages.world
        world.on_leader(lambda: self._begin(settings, teacher, stages))
        self.complete_pool(settings, teacher, stages, forecast)
        if not world.on_leader(lambda: self.is_fitted):
            log.info("Stage 2 of 3: fitting the target to them.")
            stages.train(Denoise, self.fitting(settings), forecast.work_left_in("target"))
        log.info("Stage 3 of 3: distilling the target.")

    def complete_pool(
        self, settings: DistillSettings, teacher: URSACheckpoint, stages: Stages, forecast: Forecast
    ) -> None:
        """Draw whatever the pool lacks, whether it was never drawn or has been lost since."""
        world, size = stages.world, settings.distill.target_samples
        if world.on_leader(lambda: self.pool.is_complete(size)):
            return
        if stages.is_resumed and self.is_begun:
            # The prompts are the stream's concern by now, but the teacher must run as it did.
            world.on_leader(
                lambda: self._refuse_changes(
                    _Origin.read(self._origin), _Origin.of(settings, teacher), allow_other_rows=True
                )
            )
        self.pool.complete(settings, teacher, stages, forecast.work_left_in("pool"))

    def fitting(self, settings: DistillSettings) -> DenoiseSettings:
        """Return the settings of the fit: a `denoise` run on distillation's machines and batch."""
        dimo, experiment = settings.distill, settings.experiment
        run, rate = RunFolder(self._run.absolute()), dimo.target_lr
        folder = run.path / self._fit.path.name
        is_elsewhere = run.checkpoints.is_symlink()  # The user keeps checkpoints on another disk.
        schedule = ScheduleParameters(
            lr_max=rate, warmup_steps=round(WARMUP_SHARE * dimo.target_steps)
        )
        return DenoiseSettings(
            recipe="denoise",
            denoise=ObjectiveSettings(
                model=dimo.teacher_ckpt,
                weights=dimo.teacher_weights,
                data=str(self.pool.file.absolute()),
                motion_score=dimo.pool_motion_score,
                prompt_dropout=0.0,
                # A clean frame beside noisy ones is what image-to-video shows the target.
                time_per_frame=dimo.image_to_video,
                baked=True,
                guide=_guide_of(dimo),
                **{name: getattr(dimo, name) for name in _SHARED_WITH_THE_FIT},
            ),
            experiment=ExperimentSettings(
                name=f"{experiment.name} target",
                output_dir=str(folder),
                checkpoint_dir=str(run.checkpoints.resolve() / _ELSEWHERE)
                if is_elsewhere
                else "checkpoints",
                tensorboard_dir=str(run.within(experiment.tensorboard_dir) / "target"),
                # Samples that were lost and drawn again need not be the same to the bit.
                allow_changed_data=True,
                keep_last=1,
                sample_every=0,
                **{name: getattr(experiment, name) for name in _SAVING_AND_LOGGING},
            ),
            training=replace(settings.training, max_train_steps=dimo.target_steps, ema_decay=0.0),
            parallel=replace(settings.parallel, deepspeed_config=None),
            optimizer=schema.changed(settings.optimizer_aux, {"params.lr": rate}),
            lr_scheduler=ScheduleSettings(params=schedule),
            # The pool's index then goes when the run does.
            dataloader=LoaderSettings(cache_dir=str(folder / "index")),
            evaluation=PeriodicEvaluationSettings(),
        )

    def refuse_unsuitable_reuse(self, settings: DistillSettings, teacher: URSACheckpoint) -> None:
        if settings.distill.reuse:
            self._open_reused(_Origin.of(settings, teacher), settings, teacher)

    def _open_reused(
        self, wanted: _Origin, settings: DistillSettings, teacher: URSACheckpoint
    ) -> "Target | None":
        """Return the run that `distill.reuse` names, if any. Refuse one that does not suit."""
        if not wanted.reuse:
            return None
        other = Target(Path(wanted.reuse))
        if other._run.resolve() == self._run.resolve():
            raise UserError("distill.reuse must name another run than experiment.output_dir.")
        other._refuse_other_pool(wanted)
        other._refuse_unseen_prompts(settings, teacher)
        return other

    def _begin(self, settings: DistillSettings, teacher: URSACheckpoint, stages: Stages) -> None:
        wanted, folder = _Origin.of(settings, teacher), stages.folder
        if settings.experiment.resume and self.is_begun:
            earlier = _Origin.read(self._origin)
            if wanted.reuse in (None, earlier.reuse):
                self._refuse_changes(earlier, wanted, settings.experiment.allow_changed_data)
                self._refuse_unseen_prompts(settings, teacher)
                stages.prepare_folder()
                dataclasses.replace(wanted, reuse=earlier.reuse).write(self._origin)
                return
        other = self._open_reused(wanted, settings, teacher)
        stages.prepare_folder()
        made = [self.pool.file, self.pool.parts, self._fit.path, folder.checkpoints / _ELSEWHERE]
        if any(map(Path.exists, made)):
            aside = folder.set_aside(*made, self._origin)
            log.warning(f"An earlier pool and target have been moved to {aside}.")
        if other:
            self._take_from(other, wanted)
        wanted.write(self._origin)

    def _refuse_changes(self, earlier: _Origin, wanted: _Origin, allow_other_rows: bool) -> None:
        """Refuse settings that would make another pool. The fit's are free until it starts."""
        fit = earlier.fit if self._fit.path.exists() else {_SIZE: earlier.fit[_SIZE]}
        if changes := _changes(earlier.pool | fit, wanted.pool | wanted.fit):
            advice = "Put that back, or start afresh with experiment.resume=false."
        elif earlier.rows != wanted.rows and not allow_other_rows:
            changes = "the prompts, those held out, or training.seed differed"
            advice = "Put that back, or keep what is drawn with experiment.allow_changed_data=true."
        else:
            return
        raise UserError(
            f"The pool and target of {self._run} were begun with other settings: {changes}. "
            + advice
        )

    def _refuse_other_pool(self, wanted: _Origin) -> None:
        self.check_reusable()
        if changes := _changes(_Origin.read(self._origin).pool, wanted.pool):
            raise UserError(
                f"distill.reuse: the pool of {self._run} was drawn with other settings: {changes}."
            )

    def _take_from(self, other: "Target", wanted: _Origin) -> None:
        """Copy the other run's pool, and its target if that suits, so that this run outlives it."""
        theirs = _Origin.read(other._origin)
        taken = self.pool.start_from(other.pool, wanted.fit[_SIZE])
        log.info(f"Took {taken:,} samples, with their prompts, from the pool of {other._run}.")
        if changes := _changes(theirs.fit, wanted.fit):
            log.info(f"Its target does not apply: {changes}.")
        elif other.is_fitted:
            with atomically(self._fit.final) as draft:
                shutil.copytree(other._fit.final, draft)
            log.info("Took its target too.")

    def _refuse_unseen_prompts(self, settings: DistillSettings, teacher: URSACheckpoint) -> None:
        if shared := self.pool.first_kept_for_evaluation(settings, teacher):
            raise UserError(
                f"The pool of {self._run}, {shared} is a prompt that this run keeps for "
                "evaluation. Hold out the same prompts as when it was drawn."
            )


def spared_by_reuse(dimo: DiMOSettings) -> tuple[int, bool]:
    """Return how many samples `distill.reuse` gives the pool, and whether it gives the target."""
    return Target(Path(dimo.reuse)).offer_to(dimo) if dimo.reuse else (0, False)


def _guide_of(dimo: DiMOSettings) -> GuideSettings:
    if not dimo.target_kl_share:
        return GuideSettings()
    return GuideSettings(
        share=dimo.target_kl_share,
        scale=dimo.teacher_scale,
        trunc=dimo.teacher_cfg_trunc,
        negative_prompt=dimo.negative_prompt,
    )


def _fit_of(dimo: DiMOSettings) -> dict[str, Any]:
    return {name: getattr(dimo, name) for name in _SHAPE_THE_FIT}


def _changes(then: dict[str, Any], now: dict[str, Any]) -> str:
    return "; ".join(
        f"distill.teacher_ckpt held {_FINGERPRINTS[name]}"
        if name in _FINGERPRINTS
        else f"distill.{name} was {then[name]!r} and is now {value!r}"
        for name, value in now.items()
        if then.get(name, value) != value
    )
