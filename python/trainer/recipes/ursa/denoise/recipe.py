"""Corrupt a grid along the metric path, and predict every clean code."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.compute.world import World
from trainer.engine.engine import Engine
from trainer.engine.learner import LearnerSpec
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.validation import Report, Standing, ValidationSchedule
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models import lora
from trainer.models.family import SampleRequest
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.config import Grid
from trainer.models.ursa.denoising import corrupted, denoising_loss
from trainer.models.ursa.generate import PREVIEW_PROMPTS, Previewer, write_samples
from trainer.models.ursa.generation import make_sampler
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.denoise.data import GridData, Rows
from trainer.recipes.ursa.denoise.network import ADAPTER, blueprint, starting_weights
from trainer.recipes.ursa.denoise.settings import DenoiseSettings
from trainer.recipes.ursa.denoise.validation import Validation
from trainer.recipes.ursa.denoise.workload import denoising_workload
from trainer.runs.checkpoint_format import State

_CPU = torch.device("cpu")


class Denoise(Recipe[DenoiseSettings]):
    stream: tokenstream.Stream
    shares_sampling = True

    def __init__(self, settings: DenoiseSettings, world: World) -> None:
        objective = settings.denoise
        self._settings = settings
        self._base = base = URSACheckpoint(
            objective.model,
            world.device,
            weights=objective.weights,
            from_scratch=objective.from_scratch,
            split_special_tokens=bool(settings.training.split_special_tokens),
        )
        self._inputs = base.inputs("denoise.model")
        self._previewer = Previewer(base, settings.experiment.sample_every, world.is_leader)
        self._data = data = GridData(settings, base)
        self.stream = data.training(world)
        self._preview_ids = data.first_prompts(PREVIEW_PROMPTS)
        self._record = _record_for_data(settings, base, data.survey().typical)
        self.validation_schedule = ValidationSchedule.throughout(settings.evaluation.every)
        if settings.evaluation.every:
            self._validation = Validation(settings, data, base.path, world)

    def build(self, engine: Engine) -> None:
        settings, network = self._settings, blueprint(self._base.config, self._settings.denoise)
        engine.place(network, starting_weights(network, self._base, settings))
        self._adapter = ADAPTER if settings.denoise.lora_rank else None
        self._engine, self._network = engine, network
        self._learner = engine.add_learner(
            LearnerSpec(
                name="model",
                network=network,
                parameters={name: p for name, p in network.named_parameters() if p.requires_grad},
                optimizer=settings.optimizer,
                schedule=engine.schedule(settings.lr_scheduler),
                max_grad_norm=settings.denoise.grad_clip,
                ema_decay=settings.training.ema_decay,
            )
        )

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[Rows]:
        batch, size = next(stream), self._settings.denoise.batch_size_per_gpu
        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return [self._data.read(self.stream, batch, rows) for rows in parts]

    def update(self, completed: int, batch: list[Rows]) -> None:
        engine, config = self._engine, self._base.config
        micro_batches = engine.micro_batches(completed, self._settings.denoise.batch_size_per_gpu)
        for micro, rows in zip(micro_batches, batch, strict=True):
            loss, codes = self._loss(rows, micro.draws), rows.codes
            self._learner.backward(loss, is_last=micro.is_last)
            length = rows.prompt_ids.shape[1] + 1 + codes[0].numel()
            flops = config.denoising_flops(length, codes[0].numel(), not self._adapter)
            engine.meter.count(tokens=codes.numel(), passes=len(codes), flops=len(codes) * flops)
            engine.meter.record("loss", loss)
        self._learner.step(completed)

    def _loss(self, rows: Rows, draws: Draws) -> Tensor:
        objective, backend = self._settings.denoise, self._settings.training.loss_backend
        codes = send(rows.codes, self._base.device)
        prompt_ids = send(self._data.drawn_prompts(rows, draws), codes.device)
        noisy = corrupted(self._base.path, codes, draws, objective.time_per_frame, backend)
        return denoising_loss(self._network, prompt_ids, noisy, codes, self._adapter, backend)

    def validate(self, step: int) -> Report:
        held_out = self._validation(self._network, self._adapter)
        log.info(f"Step {step}, held out: loss {held_out.loss:.4f}")
        return Report(
            metrics={"val/loss": held_out.loss},
            standing=Standing(step=step, distance=held_out.loss, basis=held_out.basis),
        )

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def state(self) -> State:
        return State(values=self._record.as_stored())

    def preview(self, stem: Path) -> None:
        training = self._settings.training
        sampler = make_sampler(
            self._base, self._network, self._record, self._adapter, training.loss_backend
        )
        self._previewer.write(stem, sampler, self._preview_ids, training.seed)

    @classmethod
    def write_final(cls, run: SavedRun[DenoiseSettings], folder: Path) -> None:
        """A whole checkpoint in URSA's layout, ready to be a teacher."""
        base = _saved_base(run, _CPU)
        read = _reader(run, base)
        base.copy_with({name: read(name) for name in URSA(base.config).state_dict()}, folder)
        _saved_record(run).write(folder)

    @classmethod
    def sample(cls, run: SavedRun[DenoiseSettings], request: SampleRequest) -> None:
        device = World.from_environment(request.device).device
        base, record, read = cls.ursa_weights(run, device)
        write_samples(base, record, request, read)

    @classmethod
    def ursa_weights(
        cls, run: SavedRun[DenoiseSettings], device: torch.device
    ) -> tuple[URSACheckpoint, SamplingRecord, lora.WholeReader]:
        base = _saved_base(run, device)
        return base, _saved_record(run), _reader(run, base)

    @classmethod
    def evaluates_when_finished(cls, settings: DenoiseSettings) -> bool:
        return settings.evaluation.has_data

    @classmethod
    def evaluate(cls, run: SavedRun[DenoiseSettings], world: World) -> dict[str, Any]:
        if not run.settings.evaluation.has_data:
            raise UserError("There are no held-out rows. Pass evaluation.data=FILE.")
        base = _saved_base(run, world.device, bool(run.settings.training.split_special_tokens))
        validation = Validation(run.settings, GridData(run.settings, base), base.path, world)
        held_out = validation(base.load(_reader(run, base), compiled=run.settings.training.compile))
        log.info(f"Held out: loss {held_out.loss:.4f}")
        return {"step": run.checkpoint.step, "rows": held_out.rows, "loss": held_out.loss}

    @classmethod
    def workload(cls, settings: DenoiseSettings, cluster: Cluster) -> Workload:
        return denoising_workload(settings, cluster)


def _saved_base(
    run: SavedRun[DenoiseSettings], device: torch.device, split_special_tokens: bool = True
) -> URSACheckpoint:
    """Only adapters still need the weights that the run started from."""
    objective = run.settings.denoise
    return URSACheckpoint(
        objective.model,
        device,
        weights=objective.weights if objective.lora_rank else None,
        split_special_tokens=split_special_tokens,
    )


def _reader(run: SavedRun[DenoiseSettings], base: URSACheckpoint) -> lora.WholeReader:
    saved, objective = run.weights("model"), run.settings.denoise
    if not objective.lora_rank:
        return saved.read
    run.check_inputs(base.inputs("denoise.model"))
    return lora.merged(base.weights.read, saved.read, saved.names(), objective.lora_scale)


def _saved_record(run: SavedRun[DenoiseSettings]) -> SamplingRecord:
    return SamplingRecord(**run.checkpoint.within("recipe").values)


def _record_for_data(settings: DenoiseSettings, base: URSACheckpoint, grid: Grid) -> SamplingRecord:
    objective = settings.denoise
    record = base.sampling_like(grid, objective.max_prompt_length, objective.motion_score)
    if objective.baked:
        record = dataclasses.replace(record, guidance_scale=1.0, student_mode="baked")
    return record
