"""Distillation as the engine sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenstream
from trainer.engine.checkpoint_format import Checkpoint, State
from trainer.engine.data import token_ids, training_stream
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.world import World
from trainer.errors import UserError
from trainer.models.ursa.checkpoint import URSACheckpoint, is_checkpoint
from trainer.models.ursa.generate import Previewer, make_sampler, write_samples
from trainer.recipes.distill import evaluation, student
from trainer.recipes.distill.advice import advise
from trainer.recipes.distill.prompts import training_options
from trainer.recipes.distill.scores import code_entropy
from trainer.recipes.distill.settings import DistillSettings
from trainer.recipes.distill.update import Distiller, Teacher
from trainer.recipes.distill.workload import distillation_workload
from trainer.sampling_request import SampleRequest
from trainer.terminal import log

_PREVIEW_PROMPTS = 4


class Distill(Recipe[DistillSettings]):
    settings_type = DistillSettings

    def __init__(self, settings: DistillSettings, world: World) -> None:
        dimo, loader = settings.distill, settings.prompt_dataloader
        self._settings = settings
        self._teacher = teacher = URSACheckpoint(dimo.teacher_ckpt, world.device)
        self._inputs = student.inputs(teacher)
        teacher.decoder.check_size(dimo.num_frames, dimo.height, dimo.width)
        advise(settings, teacher.decoder)
        self._previewer = Previewer(teacher, settings.experiment.sample_every, world.is_leader)
        self.stream = training_stream(
            dimo.prompt_source,
            loader,
            settings,
            world,
            dimo.batch_size_per_gpu,
            **training_options(settings, teacher),
        )
        self._preview_ids = evaluation.prompt_ids(settings, teacher, _PREVIEW_PROMPTS)
        self._first_entropy: float | None = None
        self._is_collapsed = False

    def build(self, engine: Engine) -> None:
        dimo, checkpoint = self._settings.distill, self._teacher
        teacher = Teacher(
            config=checkpoint.config,
            weights=checkpoint.weights.read,
            path=checkpoint.path,
            grid=checkpoint.decoder.config.grid(dimo.num_frames, dimo.height, dimo.width),
            negative_ids=checkpoint.tokenizer.encode(
                [dimo.negative_prompt], dimo.max_prompt_length
            ),
        )
        self._meter = engine.meter
        self._distiller = Distiller(self._settings, engine, teacher)

    def update(self, completed: int, batch: tokenstream.Batch) -> None:
        self._distiller.update(completed, token_ids(batch))
        self._watch_for_collapse(completed + 1)

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def state(self) -> State:
        assert self._distiller.previous is not None
        return State({"previous": self._distiller.previous}, {"first_entropy": self._first_entropy})

    def restore(self, saved: Checkpoint) -> None:
        self._distiller.previous = saved.read("previous").to(self._teacher.device)
        self._first_entropy = saved.values["first_entropy"]

    def preview(self, stem: Path) -> None:
        role, training = self._distiller.student, self._settings.training
        record = student.sampling_record(self._settings)
        sampler = make_sampler(
            self._teacher, role.network, record, role.adapter, training.loss_backend
        )
        self._previewer.write(stem, sampler, self._preview_ids, training.seed)

    @classmethod
    def write_final(cls, run: SavedRun[DistillSettings], folder: Path) -> None:
        student.write_state_dicts(run, folder)

    @classmethod
    def export(cls, run: SavedRun[DistillSettings], folder: Path) -> None:
        student.write_pipeline(run, folder)

    @classmethod
    def evaluates_when_finished(cls, settings: DistillSettings) -> bool:
        return evaluation.has_unseen_prompts(settings)

    @classmethod
    def evaluate(cls, run: SavedRun[DistillSettings], world: World) -> dict[str, Any]:
        return evaluation.compare_with_teacher(run, world)

    @classmethod
    def sample(cls, run: SavedRun[DistillSettings], request: SampleRequest) -> None:
        teacher = student.open_teacher(run, World.from_environment(request.device).device)
        record = student.sampling_record(run.settings)
        write_samples(teacher, record, request, student.reader(run, teacher))

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return is_checkpoint(folder)

    @classmethod
    def sample_pretrained(
        cls, model: str, arguments: Sequence[str], request: SampleRequest
    ) -> None:
        if arguments:
            raise UserError(
                f"Settings apply to a run's folder, which {model} is not. "
                "A prompt is given as --prompt TEXT."
            )
        checkpoint = URSACheckpoint(model, World.from_environment(request.device).device)
        write_samples(checkpoint, checkpoint.sampling, request)

    @classmethod
    def workload(cls, settings: DistillSettings, cluster: Cluster) -> Workload:
        return distillation_workload(settings, cluster)

    def _watch_for_collapse(self, step: int) -> None:
        assert self._distiller.previous is not None
        entropy = code_entropy(self._distiller.previous)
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
                "Try a lower student learning rate, or more distill.fake_rounds."
            )
