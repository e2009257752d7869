"""Teach the policy to denoise winners better than its reference does, and losers worse."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import tokenstream
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.data.held_out import HeldOutRows
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe
from trainer.engine.validation import Report, ValidationSchedule
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.previews import can_preview, forgiving
from trainer.io.terminal import log
from trainer.models.preference_loss import pair_scores
from trainer.models.pretrained import config_in
from trainer.models.sd3.family import Networks, SD3Model, add_noise, training_levels, write_sheet
from trainer.models.sd3.folder import Autoencoder, SD3Folder
from trainer.recipes.dpo.data import PairData, Pairs
from trainer.recipes.dpo.settings import DPOSettings
from trainer.recipes.dpo.workload import LEARNER, footprint_of, make_workload, pair_flops
from trainer.runs.checkpoint_format import State
from trainer.runs.saved import SavedRun, Standing

_MODEL_SETTING = "dpo.model"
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


def preference_scores(
    policy: Tensor, reference: Tensor, target: Tensor, beta: float
) -> dict[str, Tensor]:
    """Return each pair's loss and metrics, from velocities in the order winner, loser, ..."""
    # ‖p − v‖² − ‖r − v‖², factored: the two errors nearly cancel, and beta magnifies the rest.
    excess = ((policy - reference) * (policy + reference - 2 * target)).flatten(1).mean(1)
    chosen, rejected = (-beta / 2 * excess).view(-1, 2).unbind(1)
    return pair_scores(chosen, rejected) | {"chosen": chosen, "rejected": rejected}


@dataclass(frozen=True)
class Objective:
    networks: Networks
    scheduler: Any
    beta: float
    device: torch.device

    def __call__(self, pairs: Pairs, draws: Draws, purpose: str) -> dict[str, Tensor]:
        """Score the pairs. A winner and its loser share their noise, its level and their prompt."""
        clean = pairs.latents.to(self.device).float()
        noise = draws.normal(f"{purpose} noise", *clean.shape[1:])
        levels = training_levels(self.scheduler, draws.normal(f"{purpose} level"))
        noise, sigmas, timesteps = (
            x.to(self.device).repeat_interleave(2, 0) for x in (noise, *levels)
        )
        prompts = pairs.prompts.for_each_of(2, self.device)
        inputs = add_noise(clean, noise, sigmas), timesteps, prompts
        reference = self.networks.reference(*inputs)
        return preference_scores(self.networks.policy(*inputs), reference, noise - clean, self.beta)


class DPO(Recipe[DPOSettings]):
    stream: tokenstream.Stream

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
        self._world, self._model = world, starting_model(settings)
        self._base = base = self._model.base
        _refuse_ursa(base.folder)
        self._scheduler = base.scheduler()
        self.inputs = base.inputs(_MODEL_SETTING)
        self._data = data = PairData(settings, base.config)
        self.stream = data.training(world)
        self._first_pairs = data.first_pairs(_PREVIEW_PAIRS)
        self._previews = can_preview(
            settings.experiment.sample_every, lambda: base.component("vae")
        )
        every, at_start = settings.evaluation.every, settings.evaluation.at_start
        schedule = ValidationSchedule(every=every, at_start=at_start, at_resume=at_start)
        if settings.evaluation.at_end:
            schedule = schedule.ranking_the_last(settings.training.max_train_steps)
        self.validation_schedule = schedule
        self.evaluates_at_end = settings.evaluation.at_end and settings.evaluation.has_data
        if at_start or every or self.evaluates_at_end:
            self._held_out = data.held_out(world)

    def build(self, engine: Engine) -> None:
        settings = self._settings
        placed = self._model.place(engine.place)
        self._engine = engine
        self._objective = Objective(placed, self._scheduler, self._dpo.beta, engine.world.device)
        self._learner = engine.add_learner(
            LEARNER,
            placed.trained,
            settings.optimizer,
            engine.schedule(settings.lr_scheduler),
            self._dpo.grad_clip,
            parameters=placed.trained.trained(),
        )

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[list[Pairs]]:
        """Return the micro-batches of each of the step's updates."""
        read, size = self._data.reader.read, self._dpo.batch_size_per_gpu
        return [read(self.stream, next(stream), size) for _ in range(self._dpo.updates_per_step)]

    def update(self, completed: int, batch: list[list[Pairs]]) -> None:
        for number, micro_batches in enumerate(batch):
            self._accumulate(completed, number, micro_batches)
            self._learner.step(completed)

    def _accumulate(self, completed: int, number: int, micro_batches: list[Pairs]) -> None:
        """Compute the gradient of update `number` of this step."""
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
        dpo, seed = self._dpo, self._settings.training.seed
        scores = _score(self._objective, self._held_out, seed, f"Step {step}")
        basis = digest([self._held_out.identity, seed, dpo.beta, dpo.branches])
        standing = Standing(step=step, distance=scores["loss"], basis=basis)
        return Report(metrics=scores, standing=standing)

    def state(self) -> State:
        sizes = footprint_of(self._first_pairs[0], self._base.config)
        return State(values={n: getattr(sizes, n) for n in ("height", "width", "text_tokens")})

    def preview(self, stem: Path) -> None:
        """Sample from the first pairs' embeddings, so that no text encoder is loaded."""
        if not self._previews:
            return
        pairs, device, networks = self._first_pairs, self._world.device, self._objective.networks
        draws = Draws(self._settings.training.seed, 0, range(len(pairs)))
        noises = draws.normal("sample", 1, *pairs[0].latents.shape[1:]).to(device)
        rows = [
            networks.before_and_after(self._base, self._dpo.sample_steps, noise, pair.prompts)[0]
            for noise, pair in zip(noises, pairs, strict=True)
        ]
        if self._world.is_leader:
            with forgiving(stem):
                write_sheet(stem.with_suffix(".png"), Autoencoder(self._base, device), rows)

    @classmethod
    def model(cls, run: SavedRun[DPOSettings]) -> SD3Model:
        model = starting_model(run.settings)
        run.check_inputs(model.base.inputs(_MODEL_SETTING))
        model.trained, model.sizes = run.weights(LEARNER), run.checkpoint.within("recipe").values
        return model

    @classmethod
    def evaluate(cls, run: SavedRun[DPOSettings], world: World) -> dict[str, Any]:
        settings, model = run.settings, cls.model(run)
        settings.evaluation.require_data()
        data = PairData(settings, model.base.config)
        if not settings.evaluation.data:
            data.check_holdout(run.checkpoint.within("stream").values)
        held_out, scheduler = data.held_out(world), model.base.scheduler()
        objective = Objective(model.load(world.device), scheduler, settings.dpo.beta, world.device)
        scores = _score(objective, held_out, settings.training.seed, f"Step {run.checkpoint.step}")
        return {"step": run.checkpoint.step, "pairs": held_out.count, **scores}

    @classmethod
    def workload(cls, settings: DPOSettings, cluster: Cluster) -> Workload:
        _refuse_ursa(Path(settings.dpo.model).expanduser())
        return make_workload(settings)


def starting_model(settings: DPOSettings) -> SD3Model:
    dpo = settings.dpo
    return SD3Model(
        base=SD3Folder(dpo.model),
        lora=dpo,
        guidance_scale=dpo.guidance_scale,
        steps=dpo.sample_steps,
        kernels=settings.training,
        seed=settings.training.seed,
    )


def _score(
    objective: Objective, rows: HeldOutRows[Pairs], seed: int, when: str
) -> dict[str, float]:
    """Return the mean scores of held-out pairs. A pair's noise follows from its position."""
    each = rows.scores(lambda pairs, places: objective(pairs, Draws(seed, 0, places), "validation"))
    scores = {name: fmean(values) for name, values in each.items()}
    log.info(f"{when}, held out: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
    return scores


def _refuse_ursa(model: Path) -> None:
    if "lm_head_size" in config_in(model / "transformer"):
        raise UserError(
            f"dpo.model, {model}, is an URSA model, and dpo tunes SD3. Use the preference recipe: "
            "`python -m trainer config=ursa_1.7b_video_preference --help` lists its settings."
        )
