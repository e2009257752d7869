"""Corrupt a grid along the metric path, and predict every clean code."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import tokenstream
from trainer.data.streams import open_stream, token_ids, training_stream
from trainer.draws import Draws, normal_rows
from trainer.engine.checkpoint_format import State
from trainer.engine.engine import Engine
from trainer.engine.learner import LearnerSpec
from trainer.engine.placement import COMPUTE_DTYPES, Weights
from trainer.engine.plan import Cluster, Workload, network_size
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.world import World
from trainer.io.hub import locate_model
from trainer.models import lora
from trainer.models.ursa.checkpoint import SamplingRecord, URSACheckpoint
from trainer.models.ursa.denoising import corrupted, denoising_loss
from trainer.models.ursa.footprint import Footprint, Loss
from trainer.models.ursa.generate import Previewer, make_sampler, write_samples
from trainer.models.ursa.grids import COLUMNS, read_grids
from trainer.models.ursa.transformer import URSA
from trainer.recipes.denoise.settings import DenoiseSettings, ObjectiveSettings
from trainer.sampling_request import SampleRequest
from trainer.transfer import send

_CPU = torch.device("cpu")
_PREVIEW_PROMPTS = 4
_ADAPTER = "tuned"


class Denoise(Recipe[DenoiseSettings]):
    stream: tokenstream.Stream

    def __init__(self, settings: DenoiseSettings, world: World) -> None:
        objective = settings.denoise
        self._settings = settings
        self._base = base = URSACheckpoint(
            objective.model,
            world.device,
            from_scratch=objective.from_scratch,
            split_special_tokens=bool(settings.training.split_special_tokens),
        )
        self._inputs = base.inputs("denoise.model")
        self._previewer = Previewer(base, settings.experiment.sample_every, world.is_leader)
        self.stream = training_stream(
            objective.data,
            settings.dataloader,
            settings,
            world,
            objective.batch_size_per_gpu,
            columns=COLUMNS,
            **base.tokenizer.options(objective.max_prompt_length, objective.motion_score),
        )
        self._preview_ids, self._record = _first_rows(settings, base)

    def build(self, engine: Engine) -> None:
        settings, network = self._settings, _blueprint(self._base, self._settings.denoise)
        engine.place(network, _starting_weights(network, self._base, settings))
        self._adapter = _ADAPTER if settings.denoise.lora_rank else None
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

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[tuple[Tensor, Tensor]]:
        """Each micro-batch's prompt ids and grids."""
        batch, size = next(stream), self._settings.denoise.batch_size_per_gpu
        ids, vocabulary = token_ids(batch), self._base.config.lm_head_size
        parts = (slice(start, start + size) for start in range(0, len(ids), size))
        return [(ids[rows], read_grids(self.stream, batch, rows, vocabulary)) for rows in parts]

    def update(self, completed: int, batch: list[tuple[Tensor, Tensor]]) -> None:
        engine, config = self._engine, self._base.config
        micro_batches = engine.micro_batches(completed, self._settings.denoise.batch_size_per_gpu)
        for micro, (prompt_ids, codes) in zip(micro_batches, batch, strict=True):
            loss = self._loss(prompt_ids, send(codes, engine.world.device), micro.draws)
            self._learner.backward(loss, is_last=micro.is_last)
            length = prompt_ids.shape[1] + 1 + codes[0].numel()
            flops = config.denoising_flops(length, codes[0].numel(), not self._adapter)
            engine.meter.count(tokens=codes.numel(), passes=len(codes), flops=len(codes) * flops)
            engine.meter.record("loss", loss)
        self._learner.step(completed)

    def _loss(self, prompt_ids: Tensor, codes: Tensor, draws: Draws) -> Tensor:
        objective, backend = self._settings.denoise, self._settings.training.loss_backend
        # Emptied prompts teach the unconditional branch that guidance needs.
        emptied = torch.from_numpy(draws.chance("prompt dropout", objective.prompt_dropout, 1))
        prompt_ids = send(
            prompt_ids.masked_fill(emptied, self._base.tokenizer.pad_id), codes.device
        )
        noisy = corrupted(self._base.path, codes, draws, objective.time_per_frame, backend)
        return denoising_loss(self._network, prompt_ids, noisy, codes, self._adapter, backend)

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
        """A whole checkpoint in upstream's layout, ready to be a teacher."""
        base = URSACheckpoint(run.settings.denoise.model, _CPU)
        read = _reader(run, base)
        base.copy_with({name: read(name) for name in URSA(base.config).state_dict()}, folder)
        _saved_record(run).write(folder)

    @classmethod
    def sample(cls, run: SavedRun[DenoiseSettings], request: SampleRequest) -> None:
        device = World.from_environment(request.device).device
        base = URSACheckpoint(run.settings.denoise.model, device)
        write_samples(base, _saved_record(run), request, _reader(run, base))

    @classmethod
    def workload(cls, settings: DenoiseSettings, cluster: Cluster) -> Workload:
        """For grids like the data's first."""
        objective, training = settings.denoise, settings.training
        without_weights = locate_model(objective.model, ["*.json", "tokenizer/*", "scheduler/*"])
        base = URSACheckpoint(without_weights, _CPU)
        _, record = _first_rows(settings, base)
        codes = math.prod(base.decoder.config.grid(record.num_frames, record.height, record.width))
        footprint = Footprint(
            config=base.config,
            length=objective.max_prompt_length + 1 + codes,
            codes=codes,
            width=COMPUTE_DTYPES[training.mixed_precision].itemsize,
            device=cluster.device,
        )
        batch = objective.batch_size_per_gpu
        samples = batch * training.gradient_accumulation_steps
        network = _blueprint(base, objective)
        flops = base.config.denoising_flops(footprint.length, codes, not objective.lora_rank)
        size = network_size("model", network, settings.optimizer, training.ema_decay > 0)
        loss = Loss(
            batch=batch,
            sequences=batch,
            trained=size.trained,
            trains_all=not objective.lora_rank,
            accumulates=samples > batch,
        )
        return Workload(
            networks=[size],
            forward_passes=samples,
            backward_passes=samples,
            flops=samples * flops,
            recomputable=footprint.in_denoising(loss, samples),
        )


def _blueprint(base: URSACheckpoint, objective: ObjectiveSettings) -> URSA:
    network = URSA(base.config).requires_grad_(not objective.lora_rank)
    if objective.lora_rank:
        lora.add_adapter(network, _ADAPTER, objective.lora_rank, objective.lora_scale)
    return network


def _reader(run: SavedRun[DenoiseSettings], base: URSACheckpoint) -> lora.WholeReader:
    saved, objective = run.weights("model"), run.settings.denoise
    if not objective.lora_rank:
        return saved.read
    run.check_inputs(base.inputs("denoise.model"))
    return lora.merged(base.weights.read, saved.read, saved.names(), objective.lora_scale)


def _saved_record(run: SavedRun[DenoiseSettings]) -> SamplingRecord:
    return SamplingRecord(**run.checkpoint.within("recipe").values)


def _first_rows(settings: DenoiseSettings, base: URSACheckpoint) -> tuple[Tensor, SamplingRecord]:
    """Some prompts for previews, and how to sample grids like the data's first."""
    objective = settings.denoise
    options = base.tokenizer.options(objective.max_prompt_length, objective.motion_score)
    with open_stream(
        objective.data,
        settings.dataloader,
        batch_size=_PREVIEW_PROMPTS,
        epochs=None,
        shuffle=False,
        columns=COLUMNS,
        **options,
    ) as stream:
        batch = next(stream)
        [grid] = read_grids(stream, batch, slice(0, 1), base.config.lm_head_size)
    frames, height, width = base.decoder.config.size((grid.shape[0], grid.shape[1], grid.shape[2]))
    record = dataclasses.replace(
        base.sampling,
        num_frames=frames,
        height=height,
        width=width,
        max_prompt_length=objective.max_prompt_length,
    )
    if objective.motion_score is not None:
        record = dataclasses.replace(record, motion_score=objective.motion_score)
    if objective.baked:
        record = dataclasses.replace(record, guidance_scale=1.0, student_mode="baked")
    return token_ids(batch), record


def _starting_weights(network: URSA, base: URSACheckpoint, settings: DenoiseSettings) -> Weights:
    seed = settings.training.seed
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        shape = shapes[name]
        if lora.adapter_of(name):
            return lora.initial_rows(seed, name, shape, rows)
        if not settings.denoise.from_scratch:
            return base.weights.read(name, rows)
        if len(shape) == 1:
            return torch.ones(rows.stop - rows.start)
        return normal_rows(seed, name, shape, rows) * 0.5 / math.sqrt(shape[1])

    return read
