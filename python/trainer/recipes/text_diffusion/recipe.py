"""Corrupt one canvas of a response, and restore it from the prompt and the canvases before it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.config.settings import Backend
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.checkpoint import Pretrained
from trainer.models.diffusion_gemma.family import DiffusionGemmaModel
from trainer.models.diffusion_gemma.model import DiffusionGemma
from trainer.models.diffusion_gemma.sampler import soft_embedding
from trainer.models.diffusion_gemma.text import Encoder, Example, Truncations
from trainer.recipes.text_diffusion import evaluation
from trainer.recipes.text_diffusion.records import Record, Records
from trainer.recipes.text_diffusion.settings import ObjectiveSettings, TextDiffusionSettings
from trainer.recipes.text_diffusion.workload import Footprint, make_workload
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.saved import SavedRun

IGNORED = -100
_TIME_MARGIN = 1e-4
_MODEL_SETTING = "text_diffusion.model"
Run = SavedRun[TextDiffusionSettings]


class Inputs(NamedTuple):
    """A micro-batch. It omits the Gemma example's prompt padding, which takes no positions."""

    # [batch, longest]: each prompt, then its clean canvases, then padding.
    ids: Tensor
    lengths: Tensor
    next_ids: Tensor
    # The canvas that is denoised, and the position of its first token.
    clean: Tensor
    noisy: Tensor
    starts: Tensor
    is_self_conditioned: Tensor

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(tensor.to(device) for tensor in self))


def self_conditioned(draws: Draws, objective: ObjectiveSettings) -> Tensor:
    return torch.from_numpy(draws.chance("self-conditioning", objective.self_conditioning))


def make_inputs(
    examples: Sequence[Example],
    draws: Draws,
    objective: ObjectiveSettings,
    eos_id: int,
    vocabulary: int,
) -> Inputs:
    size = objective.canvas_length
    rows = [
        torch.tensor(e.prompt + e.response + [eos_id] * (-len(e.response) % size)) for e in examples
    ]
    ids, lengths = pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
    prompts = torch.tensor([len(example.prompt) for example in examples])

    following = torch.arange(1, ids.shape[1] + 1)
    # In the Gemma example, padding follows a short prompt, so the response's start is no target.
    is_parted = (following == prompts[:, None]) & (prompts[:, None] < objective.prompt_length)
    next_ids = ids.roll(-1, 1).masked_fill(is_parted | (following >= lengths[:, None]), IGNORED)

    chosen = torch.from_numpy(draws.uniform("canvas")) * ((lengths - prompts) // size)
    starts = prompts + chosen.long() * size
    clean = ids.gather(1, starts[:, None] + torch.arange(size))
    time = _TIME_MARGIN + (1 - 2 * _TIME_MARGIN) * draws.uniform("time", 1)
    is_replaced = torch.from_numpy(draws.uniform("corruption", size) < time)
    noisy = torch.where(is_replaced, draws.integers("noise", vocabulary, size), clean)
    return Inputs(ids, lengths, next_ids, clean, noisy, starts, self_conditioned(draws, objective))


def losses(
    model: DiffusionGemma,
    inputs: Inputs,
    objective: ObjectiveSettings,
    backend: Backend,
    first_pass: bool,
) -> tuple[Tensor, Tensor]:
    """Return the decoder's loss and the encoder's, each a mean over examples.

    `first_pass` may be false only if no example on any rank is self-conditioned.
    """
    encoded, context = model.encode(inputs.ids, inputs.lengths)
    if objective.stop_gradient_from_denoiser_to_encoder:
        context = context.detach()
    belief = model.no_belief()
    if first_pass:
        with torch.no_grad():
            guess = model.denoise(inputs.noisy, belief, context, inputs.starts)
        informed = soft_embedding(guess, model.table, model.softcap)
        belief = torch.where(inputs.is_self_conditioned[:, None, None], informed, belief)
    denoised = model.denoise(inputs.noisy, belief, context, inputs.starts)

    def mean_over_examples(hidden: Tensor, labels: Tensor) -> Tensor:
        targets = (labels != IGNORED).sum(1, keepdim=True).clamp(min=1)
        return cross_entropy(
            hidden,
            model.table,
            labels,
            token_weight=1 / (targets * len(labels)),
            softcap=model.softcap,
            reduction="sum",
            backend=backend,
        )

    return mean_over_examples(denoised, inputs.clean), mean_over_examples(encoded, inputs.next_ids)


class TextDiffusion(Recipe[TextDiffusionSettings]):
    def __init__(self, settings: TextDiffusionSettings, world: World) -> None:
        self._settings, self._world = settings, world
        self._objective = objective = settings.text_diffusion
        self._micro_batch = settings.micro_batch(world.size)
        held = settings.evaluation
        self._records = records = Records(
            objective.data, settings.dataloader, settings, held.holdout
        )
        # Now, so that a bad file does not come to light only at the end.
        test = Records.scored(settings) if held.data else None
        shown = settings.evaluation.batch_size
        self._previews = records.held_out[:shown] or (test or records).first(shown)
        self._model = starting_model(settings)
        self._base = base = self._model.base
        self._encode = Encoder(base.tokenizer, objective, objective.system_text)
        self._truncations, self.inputs = Truncations(), base.inputs(_MODEL_SETTING)
        self.evaluates_at_end = held.at_end and held.has_data
        self.stream = records.shuffled(world)
        log.info(
            f"Training on {records.count:,} records, with {held.holdout:,} held out, "
            f"{settings.global_batch(world.size)} per step, on {world.size} × {world.device.type}."
        )

    def build(self, engine: Engine) -> None:
        settings = self._settings
        self._network = network = self._model.place(engine.place, trains=True)
        self._engine, self._footprint = engine, Footprint(network)
        self._learner = engine.add_learner(
            "model",
            network,
            settings.optimizer,
            engine.schedule(settings.lr_scheduler, from_zero=True),
            self._objective.grad_clip,
            parameters=network.trained(),
        )

    def next_batch(self, stream: Iterator[list[Record]]) -> list[tuple[Record, Example]]:
        return [(record, self._encode(record.prompt, record.response)) for record in next(stream)]

    def update(self, completed: int, batch: list[tuple[Record, Example]]) -> None:
        self._count_cuts(batch)
        engine, objective, examples = self._engine, self._objective, [ex for _, ex in batch]
        eos_id, vocabulary = self._base.tokenizer.eos_id, len(self._network.model.table)
        looks_twice = self_conditioned(engine.global_draws(completed, self._micro_batch), objective)
        for micro in engine.micro_batches(completed, self._micro_batch):
            inputs = make_inputs(examples[micro.rows], micro.draws, objective, eos_id, vocabulary)
            self._accumulate(inputs, bool(looks_twice[micro.round_slots].any()), micro.is_last)
        self._learner.step(completed)

    def _count_cuts(self, batch: list[tuple[Record, Example]]) -> None:
        own = [(self._records.locate(record), ex.cuts) for record, ex in batch if ex.cuts]
        for part in self._world.gather(own):
            for place, cuts in part:
                self._truncations.add(place, cuts)
        for name, count in self._truncations.counts.items():
            self._engine.meter.set(name, count)

    def _accumulate(self, inputs: Inputs, first_pass: bool, is_last: bool) -> None:
        objective, meter = self._objective, self._engine.meter
        backend = self._settings.training.loss_backend
        decoder, encoder = self._network(
            losses, inputs.to(self._world.device), objective, backend, first_pass
        )
        loss = objective.decoder_loss_weight * decoder + objective.encoder_loss_weight * encoder
        self._learner.backward(loss, is_last=is_last)
        for name, value in {"loss": loss, "loss_decoder": decoder, "loss_encoder": encoder}.items():
            meter.record(name, value)
        for length in inputs.lengths.tolist():
            flops = self._footprint.flops(length, objective.canvas_length, first_pass)
            meter.count(tokens=length, passes=2 + first_pass, flops=flops)

    def state(self) -> State:
        return State(values=self._truncations.counts)

    def restore(self, saved: Checkpoint) -> None:
        self._truncations.counts |= saved.values

    def preview(self, stem: Path) -> None:
        tokenizer, world = self._base.tokenizer, self._world
        examiner = evaluation.Examiner(self._network, tokenizer, self._settings, world)
        answers = examiner.answers(self._previews)
        world.on_leader(lambda: evaluation.write_answers(stem.with_suffix(".jsonl"), answers))

    @classmethod
    def model(cls, run: Run) -> DiffusionGemmaModel:
        model = starting_model(run.settings)
        run.check_inputs(model.base.inputs(_MODEL_SETTING))
        model.trained = run.weights("model")
        return model

    @classmethod
    def evaluate(cls, run: Run, world: World) -> dict[str, Any]:
        return evaluation.evaluate(run, cls.model(run), world)

    @classmethod
    def workload(cls, settings: TextDiffusionSettings, cluster: Cluster) -> Workload:
        return make_workload(settings, cluster)


def starting_model(settings: TextDiffusionSettings) -> DiffusionGemmaModel:
    own, training = settings.text_diffusion, settings.training
    base = Pretrained(own.model)
    return DiffusionGemmaModel(
        base, own, own.system_text, settings.sampler, training, own, training.seed
    )
