"""Teach the policy to denoise winners better than its reference does, and losers worse."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffusers.loaders.lora_pipeline import SD3LoraLoaderMixin

import tokenstream
from trainer.compute.world import World
from trainer.engine.engine import Engine
from trainer.engine.learner import LearnerSpec
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.validation import Report, Standing, ValidationSchedule
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.family import SampleRequest
from trainer.models.lora.library import adapter_state
from trainer.models.pretrained import config_in
from trainer.models.sd3.folder import SD3Folder
from trainer.recipes.dpo import networks
from trainer.recipes.dpo.data import PairData
from trainer.recipes.dpo.objective import Objective
from trainer.recipes.dpo.pairs import Pairs
from trainer.recipes.dpo.pictures import Previewer, write_samples
from trainer.recipes.dpo.settings import DPOSettings
from trainer.recipes.dpo.validation import Validation
from trainer.recipes.dpo.workload import footprint_of, make_workload, pair_flops
from trainer.runs.checkpoint_format import State

_PREVIEW_PAIRS = 2
# verl-omni's names, so that its dashboards carry over.
_METRICS = {
    "loss": "loss",
    "actor/dpo_loss": "loss",
    "actor/implicit_acc": "accuracy",
    "actor/rewards/chosen": "chosen",
    "actor/rewards/rejected": "rejected",
    "actor/rewards/margins": "margins",
}


class DPO(Recipe[DPOSettings]):
    stream: tokenstream.Stream
    shares_sampling = True

    def __init__(self, settings: DPOSettings, world: World) -> None:
        self._settings, self._dpo = settings, settings.dpo
        if settings.dpo.has_idle_lora_settings:
            log.warning(
                "The LoRA's alpha and targets have no effect: at rank 0, every weight trains."
            )
        if settings.training.compile and settings.training.mixed_precision in ("bf16", "fp16"):
            log.warning(
                "Under training.compile, the policy and its reference may round differently, "
                "which dpo.beta magnifies. Turn it off if their first loss is far from ln 2, 0.693."
            )
        self._base = base = SD3Folder(settings.dpo.model)
        _refuse_ursa(base.folder)
        self._scheduler = base.scheduler()
        self._inputs = base.inputs(networks.MODEL_SETTING)
        self._data = data = PairData(settings, base.config)
        self.stream = data.training(world)
        first_pairs = data.first_pairs(_PREVIEW_PAIRS)
        self._first_sizes = footprint_of(first_pairs[0], base.config)
        self._previewer = Previewer(settings, base, world, first_pairs)
        every, at_start = settings.evaluation.every, settings.evaluation.at_start
        schedule = ValidationSchedule(every=every, at_start=at_start, at_resume=at_start)
        if settings.evaluation.at_end:
            schedule = schedule.ranking_the_last(settings.training.max_train_steps)
        self.validation_schedule = schedule
        if at_start or every or self.evaluates_when_finished(settings):
            self._held_out = Validation(settings, data, world)

    def build(self, engine: Engine) -> None:
        settings = self._settings
        placed = networks.place_networks(engine.place, self._base, settings)
        self._engine = engine
        self._objective = Objective(placed, self._scheduler, self._dpo.beta, engine.world.device)
        self._learner = engine.add_learner(
            LearnerSpec(
                name=networks.LEARNER,
                network=placed.trained,
                parameters=placed.trained.trained(),
                optimizer=settings.optimizer,
                schedule=engine.schedule(settings.lr_scheduler),
                max_grad_norm=self._dpo.grad_clip,
                ema_decay=settings.training.ema_decay,
            )
        )

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[list[Pairs]]:
        """The micro-batches of each of the step's updates."""
        read, size = self._data.reader.read, self._dpo.batch_size_per_gpu
        return [read(self.stream, next(stream), size) for _ in range(self._dpo.updates_per_step)]

    def update(self, completed: int, batch: list[list[Pairs]]) -> None:
        for number, micro_batches in enumerate(batch):
            self._accumulate(completed, number, micro_batches)
            self._learner.step(completed)

    def _accumulate(self, completed: int, number: int, micro_batches: list[Pairs]) -> None:
        """The gradient of update `number` of this step."""
        engine, dpo, size = self._engine, self._dpo, self._dpo.batch_size_per_gpu
        earlier = number * len(micro_batches) * size * engine.world.size
        for micro, pairs in zip(engine.micro_batches(completed, size), micro_batches, strict=True):
            slots = range(earlier + micro.slots.start, earlier + micro.slots.stop)
            scores = self._objective(
                pairs, dataclasses.replace(micro.draws, samples=slots), "training"
            )
            self._learner.backward(scores["loss"].mean(), is_last=micro.is_last)
            for metric, name in _METRICS.items():
                engine.meter.record(metric, scores[name].mean())
            footprint = footprint_of(pairs, self._base.config)
            engine.meter.count(
                tokens=2 * size * footprint.image_tokens,
                passes=4 * size * dpo.branches,
                flops=size * pair_flops(dpo, footprint),
            )

    def validate(self, step: int) -> Report:
        scores = self._held_out(self._objective)
        log.info(
            f"Step {step}, held out: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}"
        )
        return Report(
            metrics={f"val/{name}": value for name, value in scores.items()},
            standing=Standing(step=step, distance=scores["loss"], basis=self._held_out.basis),
        )

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def state(self) -> State:
        names = ("height", "width", "text_tokens")
        return State(values={name: getattr(self._first_sizes, name) for name in names})

    def preview(self, stem: Path) -> None:
        self._previewer.write(stem, self._objective.networks)

    @classmethod
    def write_final(cls, run: SavedRun[DPOSettings], folder: Path) -> None:
        """A LoRA for `load_lora_weights`; or after full tuning, a transformer and a scheduler."""
        dpo, saved = run.settings.dpo, run.weights(networks.LEARNER)
        if not dpo.lora_rank:
            weights = {name: saved.read(name) for name in saved.names()}
            networks.saved_base(run).write_transformer(weights, folder)
            return
        SD3LoraLoaderMixin.save_lora_weights(
            folder,
            transformer_lora_layers=dict(adapter_state(saved.names(), saved.read)),
            # Without it, diffusers would take alpha to be the rank.
            transformer_lora_adapter_metadata=networks.lora_config(dpo).to_dict(),
        )

    @classmethod
    def evaluates_when_finished(cls, settings: DPOSettings) -> bool:
        return settings.evaluation.at_end and settings.evaluation.has_data

    @classmethod
    def evaluate(cls, run: SavedRun[DPOSettings], world: World) -> dict[str, Any]:
        settings = run.settings
        if not settings.evaluation.has_data:
            raise UserError("There are no held-out pairs. Pass evaluation.data=FILE.")
        base = networks.saved_base(run)
        validation = Validation(settings, PairData(settings, base.config), world)
        loaded = networks.load_networks(run, base, world.device)
        scores = validation(Objective(loaded, base.scheduler(), settings.dpo.beta, world.device))
        log.info(f"Held out: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
        return {"step": run.checkpoint.step, "pairs": validation.pairs, **scores}

    @classmethod
    def sample(cls, run: SavedRun[DPOSettings], request: SampleRequest) -> None:
        write_samples(run, request)

    @classmethod
    def workload(cls, settings: DPOSettings, cluster: Cluster) -> Workload:
        _refuse_ursa(Path(settings.dpo.model).expanduser())
        return make_workload(settings)


def _refuse_ursa(model: Path) -> None:
    if "lm_head_size" in config_in(model / "transformer"):
        raise UserError(
            f"dpo.model, {model}, is an URSA model, and dpo tunes SD3. Use the preference recipe: "
            "`python -m trainer config=ursa_1.7b_video_preference --help` lists its settings."
        )
