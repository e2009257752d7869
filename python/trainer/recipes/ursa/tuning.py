"""Tuning URSA on rows of codes. `denoise` and `preference` are this recipe with two losses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws, normal_rows
from trainer.compute.placement import Place, for_inference
from trainer.compute.world import World
from trainer.config.schema import changed
from trainer.data.held_out import HeldOutRows, ScoredRows, check_same_holdout
from trainer.data.streams import training_stream
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.engine.validation import Report, ValidationSchedule
from trainer.io.terminal import Notices, log
from trainer.models import lora
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import Grid, TransformerConfig
from trainer.models.ursa.family import URSAModel
from trainer.models.ursa.grids import read_grids
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.settings import SamplingRecord
from trainer.models.ursa.sizes import (
    Footprint,
    Loss,
    read_default_steps,
    read_sizes,
    teacher_predictions,
    usual_grid,
)
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.base import (
    PREVIEW_PROMPTS,
    URSARecipe,
    open_base,
    preview_stages,
    saved_base,
)
from trainer.recipes.ursa.settings import TuningRunSettings, TuningSettings
from trainer.recipes.ursa.survey import Grids, survey_grids
from trainer.runs.checkpoint_format import Checkpoint, State, overlaid
from trainer.runs.saved import SavedRun, Standing

_ADAPTER = "tuned"
# A plan tries many workloads.
_NOTICES = Notices()

S = TypeVar("S", bound=TuningRunSettings)


class Rows(NamedTuple):
    # [B, P], as the stream tokenised them.
    prompt_ids: Tensor
    # [B, frames, rows, columns], for each of the task's columns of codes.
    codes: Sequence[Tensor]
    # Only if prompts vary by more than dropout, and so must be tokenised at each use.
    captions: Any = None


class Networks(NamedTuple):
    """The policy, which trains, and its frozen reference if it has one."""

    policy: URSA
    # Always called without an adapter, so with LoRA it is the policy itself.
    reference: URSA | None
    adapter: str | None


class Task(ABC, Generic[S]):
    """What a kind of tuning reads from its rows, and its loss."""

    learner: ClassVar[str]
    code_columns: ClassVar[Sequence[str]]
    # The name of a row in `eval.json`.
    unit: ClassVar[str] = "rows"

    def __init__(self, settings: S, base: URSACheckpoint) -> None:
        self.settings, self.base, tuning = settings, base, settings.tuning
        self.options = base.tokenizer.options(tuning.max_prompt_length, tuning.motion_score)
        self.options["columns"] = [*self.code_columns, "shape"]
        self.held_out_batch = tuning.batch_size_per_gpu
        self.source = self.readable(tuning.data, settings)
        scored = ScoredRows.of(settings.evaluation, tuning.data, settings.dataloader)
        self.scored = scored._replace(source=self.readable(scored.source, settings))

    @abstractmethod
    def scores(self, networks: Networks, rows: Rows, draws: Draws) -> dict[str, Tensor]:
        """Return the `loss` to train on, and any other metrics, each to be averaged."""

    @abstractmethod
    def validate(self, networks: Networks, rows: HeldOutRows[Rows]) -> tuple[dict[str, float], str]:
        """Return the mean scores of held-out rows, and the basis on which they can be compared."""

    @staticmethod
    def readable(source: Any, settings: TuningRunSettings) -> Any:
        """Return a source in a form that tokenstream reads."""
        return source

    @property
    def training_options(self) -> dict[str, Any]:
        return {"holdout": self.settings.evaluation.holdout, **self.options}

    def survey(self) -> Grids:
        """Check the shape of every row, and return the shapes to train on."""
        grids = survey_grids(self.source, self.settings.dataloader)
        grids.check_batches(self.settings.tuning.batch_size_per_gpu)
        if self.settings.evaluation.data:
            survey_grids(self.scored.source, self.scored.loader).check_batches(self.held_out_batch)
        return grids

    def read(self, stream: tokenstream.Stream, batch: tokenstream.Batch, rows: slice) -> Rows:
        vocabulary = self.base.config.lm_head_size
        codes = [read_grids(stream, batch, rows, vocabulary, name) for name in self.code_columns]
        return Rows(self.base.tokenizer.ids_of(batch)[rows], codes)

    def drawn_prompts(self, rows: Rows, draws: Draws) -> Tensor:
        """Empty some prompts, to teach the unconditional prediction that guidance needs."""
        emptied = draws.chance("prompt dropout", self.settings.tuning.prompt_dropout, 1)
        return rows.prompt_ids.masked_fill(torch.from_numpy(emptied), self.base.tokenizer.pad_id)

    def held_out(self, world: World) -> HeldOutRows[Rows]:
        read = partial(self.read, rows=slice(0, self.held_out_batch))
        return HeldOutRows(self.scored, self.held_out_batch, world, read, **self.options)

    def first_prompts(self, count: int) -> Tensor:
        """Return the ids of the first prompts, held-out ones if there are any."""
        with self.scored.open(batch_size=1, shuffle=False, epochs=None, **self.options) as stream:
            rows = [self.read(stream, next(stream), slice(0, 1)) for _ in range(count)]
        return torch.cat([row.prompt_ids for row in rows])

    def place(self, place: Place, trained: Checkpoint | None = None) -> Networks:
        """Load the networks as the run starts, or with the weights that it has `trained`."""
        base, seed = self.base, self.settings.training.seed
        networks = policy, reference, _ = self.blueprints(base.config, self.settings.tuning)
        shapes = {name: parameter.shape for name, parameter in policy.named_parameters()}

        def initial(name: str, rows: slice) -> Tensor:
            shape = shapes[name]
            if lora.adapter_of(name):
                return lora.initial_rows(seed, name, shape, rows)
            if not self.settings.base.from_scratch:
                return base.weights.read(name, rows)
            if len(shape) == 1:
                return torch.ones(rows.stop - rows.start)
            return normal_rows(seed, name, shape, rows) * 0.5 / math.sqrt(shape[1])

        place(policy, overlaid(initial, trained))
        if reference and reference is not policy:
            # Only on a GPU do the losses round the policy's head to 16 bits, and beta magnifies any
            # gap. Marked as trained, the reference's stays in fp32 too. It never gets a gradient.
            reference.lm_head.requires_grad_(base.device.type != "cuda")
            place(reference, initial)
        return networks

    @classmethod
    def blueprints(cls, config: TransformerConfig, tuning: TuningSettings) -> Networks:
        """Build the networks on the meta device."""
        frozen = URSA(config).requires_grad_(False)
        reference = frozen if tuning.reference_passes else None
        if not tuning.lora_rank:
            return Networks(URSA(config), reference, None)
        lora.add_adapter(frozen, _ADAPTER, tuning.lora_rank, tuning.lora_scale)
        return Networks(frozen, reference, _ADAPTER)

    @staticmethod
    def heads(tuning: Any) -> int:
        """Count the networks whose logits the loss holds at once."""
        return 1

    @classmethod
    def row_cost(cls, config: TransformerConfig, tuning: TuningSettings, codes: int) -> "RowCost":
        length, clips = tuning.max_prompt_length + 1 + codes, len(cls.code_columns)
        flops = config.denoising_flops(length, codes, not tuning.lora_rank)
        if frozen := tuning.reference_passes:
            flops += frozen * config.backbone_flops(length) + config.head_flops(codes)
        return RowCost(clips, clips * (1 + frozen), clips * flops)


class RowCost(NamedTuple):
    clips: int
    forward_passes: int
    flops: float


class Tuning(URSARecipe[S]):
    task_type: ClassVar[type[Task[Any]]]

    def __init__(self, settings: S, world: World) -> None:
        super().__init__(settings, world)
        tuning, evaluation = settings.tuning, settings.evaluation
        self._task = task = self.task_type(settings, self._base)
        size, options = tuning.batch_size_per_gpu, task.training_options
        self.stream = training_stream(
            task.source, settings.dataloader, settings, world, size, **options
        )
        self._preview_ids = task.first_prompts(PREVIEW_PROMPTS)
        grid = task.survey().typical
        self._record = self._base.sampling_like(grid, tuning.max_prompt_length, tuning.motion_score)
        if settings.is_baked:
            self._record = replace(self._record, guidance_scale=1.0, student_mode="baked")
        self.validation_schedule = ValidationSchedule.throughout(evaluation.every)
        self.evaluates_at_end = evaluation.has_data
        if evaluation.has_data:
            self._held_out = task.held_out(world)

    def build(self, engine: Engine) -> None:
        settings, self._engine = self._settings, engine
        self._networks = self._task.place(engine.place)
        self._learner = engine.add_learner(
            self._task.learner,
            self._networks.policy,
            settings.optimizer,
            engine.schedule(settings.lr_scheduler),
            settings.tuning.grad_clip,
        )

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[Rows]:
        batch, size = next(stream), self._settings.tuning.batch_size_per_gpu
        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return [self._task.read(self.stream, batch, rows) for rows in parts]

    def update(self, completed: int, batch: list[Rows]) -> None:
        engine, task, tuning = self._engine, self._task, self._settings.tuning
        size = tuning.batch_size_per_gpu
        for micro, rows in zip(engine.micro_batches(completed, size), batch, strict=True):
            drawn = rows._replace(prompt_ids=task.drawn_prompts(rows, micro.draws))
            scores = task.scores(self._networks, drawn, micro.draws)
            self._learner.backward(scores["loss"].mean(), is_last=micro.is_last)
            for name, values in scores.items():
                engine.meter.record(name, values.mean())
            codes = rows.codes[0][0].numel()
            clips, passes, flops = task.row_cost(self._base.config, tuning, codes)
            engine.meter.count(
                tokens=size * clips * codes, passes=size * passes, flops=size * flops
            )
        self._learner.step(completed)

    def validate(self, step: int) -> Report:
        scores, basis = self._task.validate(self._networks, self._held_out)
        log.info(f"Step {step}, held out: {_summary(scores)}")
        standing = Standing(step=step, distance=scores["loss"], basis=basis)
        return Report(metrics=scores, standing=standing)

    def state(self) -> State:
        return State(values=self._record.as_stored())

    def preview(self, stem: Path) -> None:
        training, (policy, _, adapter) = self._settings.training, self._networks
        sampler = Sampler.of(self._base, policy, self._record, adapter, training.loss_backend)
        self._previewer.write(stem, sampler, self._preview_ids, training.seed)

    @classmethod
    def model(cls, run: SavedRun[S]) -> URSAModel:
        base, saved = cls._saved_base(run), run.weights(cls.task_type.learner)
        tuning, read = run.settings.tuning, cast(lora.WholeReader, saved.read)
        if tuning.lora_rank:
            read = lora.merged(base.weights.read, saved.read, saved.names(), tuning.lora_scale)
        record = SamplingRecord.from_stored(run.checkpoint.within("recipe").values, saved.folder)
        return URSAModel(base, record, read, run.settings.training)

    @classmethod
    def evaluate(cls, run: SavedRun[S], world: World) -> dict[str, Any]:
        settings, evaluation = run.settings, run.settings.evaluation
        evaluation.require_data()
        task = cls.task_type(settings, cls._saved_base(run, world.device))
        if not evaluation.data:
            state, options = run.checkpoint.within("stream").values, task.training_options
            check_same_holdout(state, settings, task.source, settings.dataloader, **options)
        held_out = task.held_out(world)
        place = for_inference(World(device=world.device), settings.training).place
        scores, _ = task.validate(task.place(place, run.weights(task.learner)), held_out)
        log.info(f"Held out: {_summary(scores)}")
        return {"step": run.checkpoint.step, task.unit: held_out.count, **scores}

    @classmethod
    def workload(cls, settings: S, cluster: Cluster) -> Workload:
        return cls.workload_on(_planned_grid(settings, cls.task_type), settings, cluster)

    @classmethod
    def workload_on(cls, grid: Grid, settings: S, cluster: Cluster) -> Workload:
        """Return a step's sizes. A reference keeps nothing, so memory peaks in the policy."""
        task, tuning, training = cls.task_type, settings.tuning, settings.training
        config = read_sizes(tuning.model)[0]
        footprint = Footprint.of(config, grid, tuning.max_prompt_length, training, cluster.device)
        policy, reference, _ = task.blueprints(config, tuning)
        sizes = [network_size(task.learner, policy, settings.optimizer, training.ema_decay > 0)]
        if reference and reference is not policy:
            sizes.append(network_size("reference", reference, settings.optimizer, False))
        batch, rounds = tuning.batch_size_per_gpu, training.gradient_accumulation_steps
        clips, passes, flops = task.row_cost(config, tuning, footprint.codes)
        loss = Loss(
            batch=batch * clips,
            sequences=batch * clips,
            heads=task.heads(tuning),
            trained=sizes[0].trained,
            trains_all=not tuning.lora_rank,
            accumulates=rounds > 1,
        )
        return Workload(
            networks=sizes,
            forward_passes=batch * rounds * passes,
            backward_passes=batch * rounds * clips,
            flops=batch * rounds * flops,
            savings=more_rounds(settings, batch, f"{settings.recipe}.batch_size_per_gpu"),
            stages=preview_stages(
                settings,
                cluster,
                tuning.model,
                grid,
                footprint,
                predictions=teacher_predictions(read_default_steps(tuning.model)),
                branches=1 if settings.is_baked else 2,
            ),
            keeps_best=settings.evaluation.every > 0,
            recomputable=footprint.in_denoising(loss, batch * rounds * clips),
        )

    @classmethod
    def _saved_base(cls, run: SavedRun[S], device: torch.device | None = None) -> URSACheckpoint:
        """Open the run's base. Only adapters and references still need its weights."""
        if run.settings.tuning.lora_rank or run.settings.tuning.reference_passes:
            return saved_base(run, device)
        return open_base(changed(run.settings, {f"{run.settings.recipe}.weights": None}), device)


def _summary(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in scores.items())


def _planned_grid(settings: TuningRunSettings, task: type[Task[Any]]) -> Grid:
    """Return the data's largest grid. A run can also be planned before its clips are encoded."""
    data = settings.tuning.data
    try:
        return survey_grids(task.readable(data, settings), settings.dataloader).largest
    except FileNotFoundError:
        grid = usual_grid(settings.tuning.model)
        shape = "×".join(map(str, grid))
        _NOTICES.warn(f"{data} was not found; assuming the model's usual {shape} codes.")
        return grid
