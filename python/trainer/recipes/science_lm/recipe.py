"""Predict the next token of packed documents, with four more terms for scientific text."""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.compute.placement import for_inference
from trainer.compute.world import World
from trainer.data.held_out import dealt
from trainer.engine.engine import Engine
from trainer.engine.plan import GIB, Cluster, Workload
from trainer.engine.recipe import Recipe
from trainer.engine.validation import Report, ValidationSchedule
from trainer.io.files import digest, write_json
from trainer.io.terminal import log
from trainer.models.causal_lm.family import continuations, position_limit
from trainer.models.causal_lm.quantized import require_bitsandbytes
from trainer.recipes.science_lm.data import Inputs, ScienceData, collate
from trainer.recipes.science_lm.documents import UNLABELLED, Document, Piece
from trainer.recipes.science_lm.networks import (
    COUNT_NAMES,
    LEARNER,
    TERMS,
    Footprint,
    Objective,
    ScienceModel,
    ScienceNetwork,
    behaviour_of,
    make_workload,
    sequence_length,
)
from trainer.recipes.science_lm.settings import ScienceSettings
from trainer.recipes.science_lm.stream import Step
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.saved import SavedRun, Standing

_MODEL_SETTING = "model.name_or_path"
_DOCUMENTS_TO_SURVEY = 64
_PREVIEW_PROMPT_TOKENS = 16


class ScienceLM(Recipe[ScienceSettings]):
    def __init__(self, settings: ScienceSettings, world: World) -> None:
        self._settings, self._world = settings, world
        if settings.model.quantization:
            require_bitsandbytes()
        self._model = ScienceModel(settings)
        self._origin = origin = self._model.origin
        outline = origin.outline()
        origin.check_vocabulary(outline)
        self._length = sequence_length(settings, outline)
        self._data = ScienceData(settings, origin.tokenizer, self._length)
        self.stream = self._steps = self._data.training(world)
        self._examples = self._data.first_documents(_DOCUMENTS_TO_SURVEY)
        self.inputs = origin.inputs(_MODEL_SETTING)
        self.evaluates_at_end = settings.evaluation.has_data
        self._before_training: dict[str, Any] | None = None
        self._stage: int | None = None
        if settings.evaluation.has_data and (every := settings.evaluation.every):
            schedule = ValidationSchedule(every=every, at_start=True)
            self.validation_schedule = schedule.ranking_the_last(settings.training.max_train_steps)
            weights = dataclasses.astuple(settings.loss_weights)
            self._basis = digest([self._data.held_out_identity(), weights])
        self._describe(outline)
        self._describe_examples()

    def _describe(self, outline: Any) -> None:
        settings, world, sequences = self._settings, self._world, self._steps.layout.sequences
        log.info(
            f"Training on {sequences:,} × {self._length:,} tokens per step, "
            f"on {world.size} × {world.device.type}."
        )
        stated = settings.science_lm.global_batch_size
        if stated not in (None, sequences, sequences * self._length):
            log.warning(
                f"global_batch_size={stated} has no effect. A step is batch_size_per_gpu × "
                f"gradient_accumulation_steps × ranks = {sequences:,} sequences."
            )
        steps = settings.training.max_train_steps
        if (warmup := settings.lr_scheduler.params.warmup(steps)) > steps:
            log.warning(f"warmup_steps={warmup} outlasts the run: the rate never reaches its peak.")
        if getattr(outline.config.get_text_config(), "router_aux_loss_coef", None):
            log.warning("The experts' load-balancing loss is not among the terms that train.")

    def _describe_examples(self) -> None:
        """Log which annotations the documents have, since a misspelt field looks absent."""
        examples = self._examples
        log.info(
            f"Of {len(examples)} documents looked at, "
            f"{sum(d.domain != UNLABELLED for d in examples)} have a domain, "
            f"{sum(d.equations is not None for d in examples)} equation_spans and "
            f"{sum(d.citations is not None for d in examples)} citation_spans."
        )
        coverage = digit_coverage(examples, list(self._origin.tokenizer.digits))
        if coverage is not None and self._settings.loss_weights.numerical_loss:
            say = log.warning if coverage < 0.5 else log.info
            say(f"numerical_loss covers the {coverage:.0%} of digits that are tokens of their own.")

    def build(self, engine: Engine) -> None:
        settings, world = self._settings, self._world
        network = self._model.with_heads(engine.place, world.device)
        if layers := network.quantized.values():
            log.info(
                f"{sum(layer.count for layer in layers):,} weights are frozen in "
                f"{settings.model.quantization}: {sum(layer.bytes for layer in layers) / GIB:.2f} "
                f"GiB on every rank. LoRA of rank {settings.model.rank} trains."
            )
        self._evaluator = evaluator = Evaluator(settings, self._data, network, world)
        self._network, self._objective = network, evaluator.objective
        if not evaluator.packs:
            log.warning("This model cannot keep packed documents apart, so each gets a sequence.")
            self._steps.layout = dataclasses.replace(self._steps.layout, packs=False)
        self._meter, self._footprint = engine.meter, Footprint(network)
        self._learner = engine.add_learner(
            LEARNER,
            network,
            settings.optimizer,
            engine.schedule(settings.lr_scheduler),
            settings.science_lm.grad_clip,
        )

    def update(self, completed: int, batch: Step[list[Inputs]]) -> None:
        world = self._world
        if batch.phase.number != self._stage:
            self._stage = batch.phase.number
            log.info(str(batch.phase))

        own = torch.tensor([[inputs.counts[term] for term in TERMS] for inputs in batch.inputs])
        counts = world.sum(own.sum(0))
        # The engine averages micro-batches and ranks, which makes these the whole step's means.
        factors = (len(batch.inputs) * world.size / counts.clamp(min=1)).to(world.device)
        weights = factors.new_tensor(dataclasses.astuple(self._settings.loss_weights))
        for inputs in batch.inputs:
            terms = self._network(self._objective, inputs.to(world.device)) * factors
            loss = (terms * weights).sum()
            self._learner.backward(loss, is_last=inputs is batch.inputs[-1])
            self._record(inputs, loss, terms)
        self._learner.step(completed)

        totals = {name: int(counts[TERMS.index(term)]) for term, name in COUNT_NAMES.items()}
        totals |= {"stage": batch.phase.number, **batch.counts}
        for name, value in totals.items():
            self._meter.set(name, value)

    def _record(self, inputs: Inputs, loss: torch.Tensor, terms: torch.Tensor) -> None:
        meter, tokens = self._meter, sum(inputs.lengths)
        for name, value in zip(("loss", *TERMS), (loss, *terms), strict=True):
            meter.record(name, value)
        meter.record("packing_efficiency", tokens / (len(inputs.input_ids) * self._length))
        meter.count(tokens=tokens, passes=1, flops=self._footprint.flops(inputs.lengths))

    def validate(self, step: int) -> Report:
        scores = self._evaluator.scores()
        _report(f"Step {step}" if step else "Before training", scores)
        if not step:
            self._before_training = scores
        return Report(
            metrics=as_metrics(scores),
            standing=Standing(step=step, distance=scores["loss"], basis=self._basis),
        )

    def state(self) -> State:
        return State(values={"before_training": self._before_training})

    def restore(self, saved: Checkpoint) -> None:
        self._before_training = saved.values["before_training"]

    def preview(self, stem: Path) -> None:
        """Write the likeliest continuation of the start of one document."""
        tokenizer, sampler = self._origin.tokenizer, self._settings.sampler
        limit = position_limit(self._network.model) or 2 * sampler.max_new_tokens
        for document in self._examples[:1]:
            kept = min(_PREVIEW_PROMPT_TOKENS, document.length // 2, limit // 2)
            prompt = document.tokens.ids[:kept].tolist()
            room = min(sampler.max_new_tokens, limit - kept)
            greedy = dataclasses.replace(sampler, temperature=0.0, max_new_tokens=room)
            [text] = self._network(continuations, tokenizer, [prompt], greedy, self._world.device)
            sample = {"prompt": tokenizer.decode(prompt), "text": text}
            self._world.on_leader(functools.partial(write_json, stem.with_suffix(".json"), sample))

    @classmethod
    def model(cls, run: SavedRun[ScienceSettings]) -> ScienceModel:
        model = ScienceModel(run.settings, run.weights(LEARNER))
        run.check_inputs(model.origin.inputs(_MODEL_SETTING))
        return model

    @classmethod
    def evaluate(cls, run: SavedRun[ScienceSettings], world: World) -> dict[str, Any]:
        settings, model = run.settings, cls.model(run)
        settings.evaluation.require_data()
        origin, place = model.origin, for_inference(world, settings.training).place
        network = model.with_heads(place, world.device)
        length = sequence_length(settings, network.model)
        data = ScienceData(settings, origin.tokenizer, length)
        data.check_held_out(run.checkpoint.within("stream").values)
        examples = data.first_documents(_DOCUMENTS_TO_SURVEY)
        scores = Evaluator(settings, data, network, world).scores()
        _report(f"Step {run.checkpoint.step}", scores)
        scores["digit_coverage"] = digit_coverage(examples, list(origin.tokenizer.digits))
        before = run.checkpoint.within("recipe").values["before_training"]
        # Other files or another length would make the two incomparable.
        if before and before["targets"] == scores["targets"]:
            scores["before_training"] = before
        return {"step": run.checkpoint.step, **scores}

    @classmethod
    def workload(cls, settings: ScienceSettings, cluster: Cluster) -> Workload:
        return make_workload(settings)


def _report(when: str, scores: dict[str, Any]) -> None:
    log.info(
        f"{when}, held out: loss {scores['loss']:.4f}, lm_loss {scores['lm_loss']:.4f}, "
        f"perplexity {scores['perplexity']:.4g}"
    )


class Evaluator:
    """Probes a placed network, builds its objective, and scores the held-out documents."""

    def __init__(
        self, settings: ScienceSettings, data: ScienceData, network: ScienceNetwork, world: World
    ) -> None:
        self.settings, self.data, self.network, self.world = settings, data, network, world
        found = behaviour_of(network, settings, world)
        self.packs, backend = found.packs, settings.training.loss_backend
        self.objective = Objective(network.heads, found.logits, data.digits, backend, world.device)

    @torch.no_grad()
    def scores(self) -> dict[str, Any]:
        """Score all the documents. Batching and ranks do not change the result."""
        by_source: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
        records = Counter(documents=0, bad_records=0)
        windows = self.data.held_out()
        while found := self.world.each(lambda: next(windows, None)):
            name, window = found
            documents = [document for document in window if document]
            records.update(documents=len(documents), bad_records=len(window) - len(documents))
            by_source[name] = by_source[name] + self._totals(documents)
        whole = torch.stack(list(by_source.values())).sum(0)
        scores: dict[str, Any] = {**records, **self._means(whole)}
        if len(by_source) > 1:
            scores["sources"] = {name: self._means(totals) for name, totals in by_source.items()}
        return scores

    def _totals(self, documents: Sequence[Document]) -> torch.Tensor:
        """Return each term's sum and count, [2, terms]."""

        def score(sequences: list[list[Piece]]) -> torch.Tensor:
            inputs = collate(sequences, self.data.digits, self.packs)
            sums = self.network(self.objective, inputs.to(self.world.device)).cpu().double()
            return torch.stack([sums, sums.new_tensor([inputs.counts[term] for term in TERMS])])

        sequences = self.data.sequences(documents, self.packs)
        batches = dealt(sequences, self.settings.science_lm.batch_size_per_gpu, self.world, score)
        return sum(batches, torch.zeros(2, len(TERMS), dtype=torch.float64))

    def _means(self, totals: torch.Tensor) -> dict[str, float]:
        means = dict(zip(TERMS, (totals[0] / totals[1].clamp(min=1)).tolist(), strict=True))
        counts = dict(zip(TERMS, totals[1].long().tolist(), strict=True))
        weights = dataclasses.asdict(self.settings.loss_weights)
        return {
            "loss": sum(weights[term] * means[term] for term in TERMS),
            **means,
            "perplexity": math.exp(min(means["lm_loss"], 700)),
            **{name: counts[term] for term, name in COUNT_NAMES.items()},
        }


def as_metrics(scores: dict[str, Any]) -> dict[str, float]:
    metrics = {name: scores[name] for name in ("loss", *TERMS, "perplexity")}
    sources = scores.get("sources", {})
    return metrics | {f"lm_loss/{name}": own["lm_loss"] for name, own in sources.items()}


def digit_coverage(documents: Sequence[Document], digits: Sequence[int]) -> float | None:
    """Return the share of the texts' digits that are tokens of their own."""
    written = sum(len(re.findall("[0-9]", document.text)) for document in documents)
    alone = sum(int(np.isin(document.tokens.ids, digits).sum()) for document in documents)
    return alone / written if written else None
