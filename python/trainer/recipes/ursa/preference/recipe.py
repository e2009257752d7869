"""Teach the policy to denoise winners better than its reference does, and losers worse."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import tokenstream
from trainer.compute.placement import for_inference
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
from trainer.models.ursa.generate import PREVIEW_PROMPTS, Previewer, write_samples
from trainer.models.ursa.generation import make_sampler
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.preference.data import PairData, Pairs
from trainer.recipes.ursa.preference.networks import LEARNER, place_networks
from trainer.recipes.ursa.preference.objective import Objective
from trainer.recipes.ursa.preference.settings import PreferenceSettings
from trainer.recipes.ursa.preference.workload import pair_flops, preference_workload
from trainer.runs.checkpoint_format import State

_MODEL_SETTING = "preference.model"


class Preference(Recipe[PreferenceSettings]):
    stream: tokenstream.Stream
    shares_sampling = True

    def __init__(self, settings: PreferenceSettings, world: World) -> None:
        self._settings, self._tuning = settings, settings.preference
        self._base = base = _open_base(settings, world.device)
        if base.sampling.is_distilled:
            raise UserError(
                f"{_MODEL_SETTING} is a distilled student, which gives no likelihood to outside "
                "clips. Tune its teacher, and distil the result."
            )
        self._inputs = base.inputs(_MODEL_SETTING)
        self._previewer = Previewer(base, settings.experiment.sample_every, world.is_leader)
        self._data = data = PairData(settings, base)
        self.stream = data.training(world)
        self._preview_ids = data.first_prompts(PREVIEW_PROMPTS)
        grid, tuning = data.survey().typical, self._tuning
        self._record = base.sampling_like(grid, tuning.max_prompt_length, tuning.motion_score)
        self.validation_schedule = ValidationSchedule.throughout(settings.evaluation.every)
        if settings.evaluation.has_data:
            self._held_out, self._basis = data.held_out(world), data.held_out_basis()

    def build(self, engine: Engine) -> None:
        settings, base = self._settings, self._base
        networks = place_networks(engine.place, base, settings)
        self._engine, policy = engine, networks.policy
        self._objective = Objective(
            networks, base.path, self._tuning, settings.training.loss_backend
        )
        self._learner = engine.add_learner(
            LearnerSpec(
                name=LEARNER,
                network=policy,
                parameters={name: p for name, p in policy.named_parameters() if p.requires_grad},
                optimizer=settings.optimizer,
                schedule=engine.schedule(settings.lr_scheduler),
                max_grad_norm=self._tuning.grad_clip,
                ema_decay=settings.training.ema_decay,
            )
        )

    def next_batch(self, stream: Iterator[tokenstream.Batch]) -> list[Pairs]:
        batch, size = next(stream), self._tuning.batch_size_per_gpu
        parts = (slice(start, start + size) for start in range(0, len(batch), size))
        return [self._data.read(self.stream, batch, rows) for rows in parts]

    def update(self, completed: int, batch: list[Pairs]) -> None:
        engine, tuning, size = self._engine, self._tuning, self._tuning.batch_size_per_gpu
        for micro, pairs in zip(engine.micro_batches(completed, size), batch, strict=True):
            emptied = torch.from_numpy(
                micro.draws.chance("prompt dropout", tuning.prompt_dropout, 1)
            )
            prompt_ids = pairs.prompt_ids.masked_fill(emptied, self._base.tokenizer.pad_id)
            scores = self._objective(pairs._replace(prompt_ids=prompt_ids), micro.draws)
            self._learner.backward(scores["loss"].mean(), is_last=micro.is_last)
            for name, values in scores.items():
                engine.meter.record(name, values.mean())
            codes = pairs.winners[0].numel()
            flops = size * pair_flops(self._base.config, tuning, codes)
            engine.meter.count(tokens=2 * size * codes, passes=4 * size, flops=flops)
        self._learner.step(completed)

    def validate(self, step: int) -> Report:
        scores = self._held_out.means(self._objective)
        log.info(f"Step {step}, held out: {_summary(scores)}")
        return Report(
            metrics={f"val/{name}": value for name, value in scores.items()},
            standing=Standing(step=step, distance=scores["loss"], basis=self._basis),
        )

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def state(self) -> State:
        return State(values=self._record.as_stored())

    def preview(self, stem: Path) -> None:
        training, networks = self._settings.training, self._objective.networks
        sampler = make_sampler(
            self._base, networks.policy, self._record, networks.adapter, training.loss_backend
        )
        self._previewer.write(stem, sampler, self._preview_ids, training.seed)

    @classmethod
    def ursa_weights(
        cls, run: SavedRun[PreferenceSettings], device: torch.device
    ) -> tuple[URSACheckpoint, SamplingRecord, lora.WholeReader]:
        base, saved = _saved_base(run, device), run.weights(LEARNER)
        scale = run.settings.preference.lora_scale
        read = lora.merged(base.weights.read, saved.read, saved.names(), scale)
        return base, SamplingRecord(**run.checkpoint.within("recipe").values), read

    @classmethod
    def write_final(cls, run: SavedRun[PreferenceSettings], folder: Path) -> None:
        """A whole checkpoint in URSA's layout, ready to be a teacher."""
        base, record, read = cls.ursa_weights(run, torch.device("cpu"))
        base.copy_with({name: read(name) for name in URSA(base.config).state_dict()}, folder)
        record.write(folder)

    @classmethod
    def sample(cls, run: SavedRun[PreferenceSettings], request: SampleRequest) -> None:
        base, record, read = cls.ursa_weights(run, World.from_environment(request.device).device)
        write_samples(base, record, request, read)

    @classmethod
    def evaluates_when_finished(cls, settings: PreferenceSettings) -> bool:
        return settings.evaluation.has_data

    @classmethod
    def evaluate(cls, run: SavedRun[PreferenceSettings], world: World) -> dict[str, Any]:
        settings = run.settings
        if not settings.evaluation.has_data:
            raise UserError("There are no held-out pairs. Pass evaluation.data=FILE.")
        base = _saved_base(run, world.device)
        held_out = PairData(settings, base).held_out(world)
        place = for_inference(World(device=world.device), settings.training).place
        networks = place_networks(place, base, settings, run.weights(LEARNER))
        backend = settings.training.loss_backend
        scores = held_out.means(Objective(networks, base.path, settings.preference, backend))
        log.info(f"Held out: {_summary(scores)}")
        return {"step": run.checkpoint.step, "pairs": held_out.count, **scores}

    @classmethod
    def workload(cls, settings: PreferenceSettings, cluster: Cluster) -> Workload:
        return preference_workload(settings, cluster)


def _open_base(settings: PreferenceSettings, device: torch.device) -> URSACheckpoint:
    return URSACheckpoint(
        settings.preference.model,
        device,
        weights=settings.preference.weights,
        split_special_tokens=bool(settings.training.split_special_tokens),
    )


def _saved_base(run: SavedRun[PreferenceSettings], device: torch.device) -> URSACheckpoint:
    base = _open_base(run.settings, device)
    run.check_inputs(base.inputs(_MODEL_SETTING))
    return base


def _summary(scores: dict[str, float]) -> str:
    return (
        f"accuracy {scores['accuracy']:.3f}, margin {scores['margin']:.3f}, "
        f"the winners' log-likelihood {scores['winner_drift']:+.4f} per code"
    )
