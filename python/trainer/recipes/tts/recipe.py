"""Mask some of an utterance's codes, and predict them from its text and the rest."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.compute.world import World
from trainer.data.held_out import dealt
from trainer.data.planned_stream import Step
from trainer.engine.engine import Engine
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.engine.recipe import Recipe
from trainer.engine.validation import Report, ValidationSchedule
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.io.terminal import log
from trainer.models.document_attention import Kernel, fastest_kernel
from trainer.models.library import LibraryNetwork
from trainer.models.omnivoice.checkpoint import Provenance
from trainer.models.omnivoice.family import OmniVoiceModel, write_speech
from trainer.models.omnivoice.inputs import Inputs, Utterance
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.sampler import Prompt, Sampler
from trainer.recipes.tts.data import SpeechData, Window, read_splits
from trainer.recipes.tts.omnivoice_json import training_config
from trainer.recipes.tts.settings import TTSSettings
from trainer.runs.checkpoint_format import Checkpoint, State
from trainer.runs.saved import SavedRun, Standing

_MODEL_SETTING = "model.init_from_checkpoint or llm_name_or_path"
_NO_DEV = "needs a dev split, which the data config does not have."
_SAMPLED_AT_ONCE = 16
_FP32 = 4
# A clip of 16 seconds with its text.
_USUAL_LENGTH = 450


class TTS(Recipe[TTSSettings]):
    def __init__(self, settings: TTSSettings, world: World) -> None:
        self._settings, self._world = settings, world
        self.evaluates_at_end = bool(read_splits(settings)["dev"])
        if not self.evaluates_at_end:
            if settings.evaluation.samples:
                raise UserError(f"evaluation.samples {_NO_DEV}")
            log.info("The data config has no dev split, so the run is not evaluated.")
        self._model = model = starting_model(settings, bool(settings.training.split_special_tokens))
        self._data = data = SpeechData(settings, model.origin)
        self.stream = data.training(world)
        if data.has_dev:
            data.check_dev()
            self._dev_identity = data.dev_identity()
            schedule = ValidationSchedule(every=settings.evaluation.every)
            self.validation_schedule = schedule.ranking_the_last(settings.training.max_train_steps)
        self._previews = [prompt_of(first) for first, _ in data.first_samples(1)]
        self.inputs = model.origin.inputs(_MODEL_SETTING)
        model.provenance = dataclasses.replace(model.provenance, codec=data.codec)
        # Now, so that a wrong path does not come to light only at the end.
        if (codec := model.codec_folder()) and data.codec and not data.codec.made(codec):
            log.warning(f"model.codec is not {data.codec.name}, which encoded the data.")
        previews = settings.experiment.sample_every != 0 and world.is_leader
        self._codec = model.open_codec(torch.device("cpu")) if previews else None

    def build(self, engine: Engine) -> None:
        settings = self._settings
        self._network = network = self._model.place(engine.place)
        self._kernel = attention_kernel(settings, network, engine.world.device)
        self._meter, self._footprint = engine.meter, Footprint(network)
        self._learner = engine.add_learner(
            "model",
            network,
            settings.optimizer,
            engine.schedule(settings.lr_scheduler, from_zero=True),
            settings.tts.grad_clip,
            parameters=network.trained(),
        )

    def update(self, completed: int, batch: Step[Inputs]) -> None:
        counts, backend = self._shared_counts(batch.batches), self._settings.training.loss_backend
        for inputs in batch.batches:
            loss = self._network(OmniVoice.loss, inputs, self._kernel, counts, backend)
            self._learner.backward(loss, is_last=inputs is batch.batches[-1])
            self._meter.record("loss", loss)
            self._count(inputs)
        self._learner.step(completed)
        self._meter.set("dropped_samples", batch.dropped_samples)

    def _shared_counts(self, batches: list[Inputs]) -> torch.Tensor | None:
        """Count each codebook's labels in the mean micro-batch of the step.

        The engine averages micro-batches and ranks, which makes that the loss of the whole step.
        """
        if self._settings.tts.normalize == "micro_batch":
            return None
        own = torch.stack([inputs.label_counts() for inputs in batches]).sum(0)
        return self._world.sum(own) / (len(batches) * self._world.size)

    def _count(self, inputs: Inputs) -> None:
        lengths, labels = inputs.document_lengths(), int(inputs.label_counts().sum())
        flops = self._footprint.flops(lengths, labels)
        self._meter.count(tokens=sum(lengths), passes=1, flops=flops)
        self._meter.record("packing_efficiency", sum(lengths) / inputs.document_ids.numel())
        self._meter.record("samples_per_batch", len(lengths))

    def validate(self, step: int) -> Report:
        scores = masked_scores(self._network, self._data, self._kernel, self._world)
        log.info(f"Step {step}, dev: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
        # The batching settings decide which samples are dropped.
        basis = digest([self._dev_identity, scores["samples"]])
        return Report(
            metrics=as_metrics(scores),
            standing=Standing(step=step, distance=scores["loss"], basis=basis),
        )

    def state(self) -> State:
        known = self._model.provenance
        languages = known.languages.including(self._data.languages)
        return State(values=dataclasses.asdict(Provenance(known.codec, languages)))

    def restore(self, saved: Checkpoint) -> None:
        earlier = Provenance.from_stored(saved.values)
        self._model.provenance = Provenance(self._data.codec or earlier.codec, earlier.languages)

    def preview(self, stem: Path) -> None:
        sampler = Sampler(self._network, self._model.origin.tokenizer, self._settings.sampler)
        for prompt in self._previews:
            [codes] = sampler([prompt], self._settings.training.seed)
            self._world.on_leader(partial(write_speech, stem, prompt.text, codes, self._codec))

    @classmethod
    def model(cls, run: SavedRun[TTSSettings], split_special_tokens: bool = True) -> OmniVoiceModel:
        model = starting_model(run.settings, split_special_tokens)
        run.check_inputs(model.origin.inputs(_MODEL_SETTING))
        model.trained, model.train_config = run.weights("model"), training_config(run.settings)
        model.provenance = Provenance.from_stored(run.checkpoint.within("recipe").values)
        return model

    @classmethod
    def evaluate(cls, run: SavedRun[TTSSettings], world: World) -> dict[str, Any]:
        settings = run.settings
        model = cls.model(run, bool(settings.training.split_special_tokens))
        data = SpeechData(settings, model.origin)
        if not data.has_dev:
            raise UserError(f"Evaluation {_NO_DEV}")
        data.check_dev()
        network = model.load(world.device)
        kernel = attention_kernel(settings, network, world.device)
        scores = masked_scores(network, data, kernel, world)
        log.info(f"Dev: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
        if count := settings.evaluation.samples:
            sampler = Sampler(network, model.origin.tokenizer, settings.sampler)
            scores["sampler_accuracy"] = sampler_accuracy(sampler, data, count, world)
            log.info(f"The sampler gets {scores['sampler_accuracy']:.1%} of the dev codes right.")
        return {"step": run.checkpoint.step, **scores}

    @classmethod
    def workload(cls, settings: TTSSettings, cluster: Cluster) -> Workload:
        model = starting_model(settings)
        training, tokens = settings.training, settings.batching.batch_tokens_per_gpu
        model.add_adapter(network := model.origin.outline())
        footprint, rounds = Footprint(network), training.gradient_accumulation_steps
        itemsize = COMPUTE_DTYPES[training.mixed_precision].itemsize
        documents = max(1, tokens // _USUAL_LENGTH)
        cells = tokens * network.model.audio.num_audio_codebook
        tries_flex = (
            settings.tts.attention in ("auto", "flex_attention") and cluster.device == "cuda"
        )
        uses_flex = tries_flex and settings.batching.mode == "packed"
        kept = footprint.activation_bytes(tokens, itemsize, bool(training.activation_checkpointing))
        return Workload(
            networks=[network_size("model", network, settings.optimizer, training.ema_decay > 0)],
            transient={"activations": kept},
            forward_passes=rounds,
            backward_passes=rounds,
            flops=rounds * footprint.flops([tokens // documents] * documents, cells),
            savings=more_rounds(settings, 2, "batching.batch_tokens_per_gpu")
            if tokens >= 4096
            else {},
            keeps_best=settings.evaluation.every > 0,
            can_keep_attention=not (uses_flex or training.compile),
        )


def starting_model(settings: TTSSettings, split_special_tokens: bool = True) -> OmniVoiceModel:
    training, speaking = settings.training, (settings.sampler, settings.speech)
    return OmniVoiceModel(settings.model, *speaking, training, training.seed, split_special_tokens)


def attention_kernel(
    settings: TTSSettings, network: LibraryNetwork, device: torch.device
) -> Kernel:
    asked, dtype = settings.tts.attention, COMPUTE_DTYPES[settings.training.mixed_precision]
    if asked == "sdpa" or asked == "eager":
        return asked
    if asked == "auto" and settings.batching.mode == "grouped":
        return "sdpa"
    fastest = fastest_kernel(device, dtype, network.model.head_width)
    if asked == "flex_attention" and fastest == "sdpa":
        raise UserError(f"tts.attention={asked} cannot train on this {device.type}. Use auto.")
    return fastest


@torch.no_grad()
def masked_scores(
    network: LibraryNetwork, data: SpeechData, kernel: Kernel, world: World
) -> dict[str, Any]:
    """Score the whole dev split. Batching and ranks do not change the result."""
    audio = network.model.audio
    totals = torch.zeros(3, audio.num_audio_codebook, dtype=torch.float64)
    samples = dropped = 0

    def score(window: Window, batch: Sequence[list[int]]) -> Tensor:
        return network(OmniVoice.scores, world.each(lambda: window.load(*batch)), kernel)

    windows = data.dev_windows()
    while window := world.each(lambda: next(windows, None)):
        members = window.batches.members
        samples += sum(map(len, members))
        dropped += len(window.batches.dropped)
        totals = sum(dealt(members, 1, world, partial(score, window)), totals)
    losses, hits, counts = totals
    weights = torch.tensor(audio.audio_codebook_weights, dtype=torch.float64)
    losses = losses / counts.clamp(min=1)
    return {
        "samples": samples,
        "dropped_samples": dropped,
        "loss": (losses @ weights / weights.sum()).item(),
        "accuracy": (hits.sum() / counts.sum().clamp(min=1)).item(),
        "codebook_loss": losses.tolist(),
        "codebook_accuracy": (hits / counts.clamp(min=1)).tolist(),
    }


def sampler_accuracy(sampler: Sampler, data: SpeechData, count: int, world: World) -> float:
    """Return the share of codes that the sampler gets right from text and length alone."""
    samples = data.first_samples(count)

    def matches(places: range) -> list[NDArray[np.bool_]]:
        utterances, codes = zip(*(samples[place] for place in places), strict=True)
        sampled = sampler(list(map(prompt_of, utterances)), 0, places.start)
        return [ours == theirs for ours, theirs in zip(sampled, codes, strict=True)]

    grids = list(chain.from_iterable(dealt(range(len(samples)), _SAMPLED_AT_ONCE, world, matches)))
    return sum(int(grid.sum()) for grid in grids) / max(1, sum(grid.size for grid in grids))


def prompt_of(utterance: Utterance) -> Prompt:
    return Prompt(utterance.text, utterance.frames, utterance.language, utterance.instruction)


def as_metrics(scores: dict[str, Any]) -> dict[str, float]:
    metrics = {name: scores[name] for name in ("loss", "accuracy")}
    for name in ("loss", "accuracy"):
        values = enumerate(scores[f"codebook_{name}"])
        metrics |= {f"{name}_{codebook}": value for codebook, value in values}
    return metrics


class Footprint:
    def __init__(self, network: LibraryNetwork) -> None:
        model, config = network.model, network.model.llm.config
        parameters = [p for block in network.blocks() for p in block.parameters()]
        # Every weight costs a forward and a backward product, and one more if it trains.
        self._flops_a_token = 2 * sum(p.numel() * (2 + p.requires_grad) for p in parameters)
        self._layers, self._width = len(network.blocks()), config.hidden_size
        self._queries = config.num_attention_heads * model.head_width
        self._inner = getattr(config, "intermediate_size", None) or 4 * self._width
        self._audio = model.audio

    def flops(self, document_lengths: Sequence[int], labels: int) -> int:
        attention = 12 * self._layers * self._queries * sum(n * n for n in document_lengths)
        head = 6 * labels * self._width * self._audio.audio_vocab_size
        return self._flops_a_token * sum(document_lengths) + attention + head

    def activation_bytes(self, tokens: int, itemsize: int, checkpointing: bool) -> int:
        """Estimate for blocks like Qwen3's: norms keep fp32, and the rest the compute type."""
        norms = _FP32 * (4 * self._width + 3 * self._queries)
        block = norms + itemsize * (5 * self._width + 4 * self._queries + 4 * self._inner)
        kept = _FP32 * self._width * self._layers + block if checkpointing else block * self._layers
        # The block in its backward pass has gradients of about half its size.
        return tokens * (kept + block // 2)
