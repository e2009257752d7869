"""Mask some of an utterance's codes, and predict them from its text and the rest."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from trainer.compute.world import World
from trainer.data.planned_stream import Step
from trainer.engine.engine import Engine
from trainer.engine.learner import LearnerSpec
from trainer.engine.plan import Cluster, Workload
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.validation import Report, Standing, ValidationSchedule
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.family import SampleRequest
from trainer.models.omnivoice.checkpoint import is_checkpoint
from trainer.models.omnivoice.inputs import Inputs
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.sampler import Sampler
from trainer.models.pretrained import digest
from trainer.recipes.tts import evaluation, networks, speech
from trainer.recipes.tts.data import SpeechData, read_splits
from trainer.recipes.tts.provenance import Provenance
from trainer.recipes.tts.settings import TTSSettings
from trainer.recipes.tts.workload import Footprint, make_workload
from trainer.runs.checkpoint_format import Checkpoint, State

_NO_DEV = "needs a dev split, which the data config does not have."


class TTS(Recipe[TTSSettings]):
    shares_sampling = True

    def __init__(self, settings: TTSSettings, world: World) -> None:
        self._settings, self._world = settings, world
        if not self.evaluates_when_finished(settings):
            if settings.evaluation.samples:
                raise UserError(f"evaluation.samples {_NO_DEV}")
            log.info("The data config has no dev split, so the run is not evaluated.")
        splits = bool(settings.training.split_special_tokens)
        self._origin = origin = networks.open_origin(settings.model, splits)
        self._data = data = SpeechData(settings, origin)
        self.stream = data.training(world)
        if data.has_dev:
            data.check_dev()
            self._dev_identity = data.dev_identity()
            schedule = ValidationSchedule(every=settings.evaluation.every)
            self.validation_schedule = schedule.ranking_the_last(settings.training.max_train_steps)
        self._previews = [evaluation.prompt_of(first) for first, _ in data.first_samples(1)]
        self._inputs = origin.inputs(networks.MODEL_SETTING)
        self._provenance = provenance = Provenance.of_origin(origin, data.codec)
        # Now, so that a wrong path does not come to light only at the end.
        codec = provenance.codec_folder(settings.model.codec, origin)
        if codec and data.codec and not data.codec.made(codec):
            log.warning(f"model.codec is not {data.codec.name}, which encoded the data.")
        previews = settings.experiment.sample_every != 0 and world.is_leader
        cpu = torch.device("cpu")
        self._codec = speech.open_codec(provenance, settings, origin, cpu) if previews else None

    def build(self, engine: Engine) -> None:
        settings, training = self._settings, self._settings.training
        self._network = network = networks.place_network(engine.place, self._origin, settings)
        self._kernel = networks.attention_kernel(settings, network, engine.world.device)
        self._meter, self._footprint = engine.meter, Footprint(network)
        self._learner = engine.add_learner(
            LearnerSpec(
                name=networks.LEARNER,
                network=network,
                parameters=network.trained(),
                optimizer=settings.optimizer,
                schedule=engine.schedule(settings.lr_scheduler, from_zero=True),
                max_grad_norm=settings.tts.grad_clip,
                ema_decay=training.ema_decay,
            )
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
        """Each codebook's labels in the mean micro-batch of the step.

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
        scores = evaluation.masked_scores(self._network, self._data, self._kernel, self._world)
        log.info(f"Step {step}, dev: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
        # The batching settings decide which samples are dropped.
        basis = digest([self._dev_identity, scores["samples"]])
        return Report(
            metrics=evaluation.as_metrics(scores),
            standing=Standing(step=step, distance=scores["loss"], basis=basis),
        )

    def inputs(self) -> dict[str, str]:
        return self._inputs

    def state(self) -> State:
        languages = self._provenance.languages.including(self._data.languages)
        return State(values=dataclasses.asdict(Provenance(self._provenance.codec, languages)))

    def restore(self, saved: Checkpoint) -> None:
        earlier = Provenance.saved_in(saved)
        self._provenance = Provenance(self._data.codec or earlier.codec, earlier.languages)

    def preview(self, stem: Path) -> None:
        sampler = Sampler(self._network, self._origin.tokenizer, self._settings.sampler)
        for prompt in self._previews:
            [codes] = sampler([prompt], self._settings.training.seed)
            write = functools.partial(speech.write_speech, stem, prompt.text, codes, self._codec)
            self._world.on_leader(write)

    @classmethod
    def write_final(cls, run: SavedRun[TTSSettings], folder: Path) -> None:
        networks.write_checkpoint(run, folder)

    @classmethod
    def evaluates_when_finished(cls, settings: TTSSettings) -> bool:
        return bool(read_splits(settings)["dev"])

    @classmethod
    def evaluate(cls, run: SavedRun[TTSSettings], world: World) -> dict[str, Any]:
        settings = run.settings
        origin = networks.saved_origin(run, bool(settings.training.split_special_tokens))
        data = SpeechData(settings, origin)
        if not data.has_dev:
            raise UserError(f"Evaluation {_NO_DEV}")
        data.check_dev()
        network = networks.load_network(
            origin, settings, world.device, run.weights(networks.LEARNER)
        )
        kernel = networks.attention_kernel(settings, network, world.device)
        scores = evaluation.masked_scores(network, data, kernel, world)
        log.info(f"Dev: loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
        if count := settings.evaluation.samples:
            sampler = Sampler(network, origin.tokenizer, settings.sampler)
            scores["sampler_accuracy"] = evaluation.sampler_accuracy(sampler, data, count, world)
            log.info(f"The sampler gets {scores['sampler_accuracy']:.1%} of the dev codes right.")
        return {"step": run.checkpoint.step, **scores}

    @classmethod
    def sample(cls, run: SavedRun[TTSSettings], request: SampleRequest) -> None:
        origin, provenance = networks.saved_origin(run), networks.saved_provenance(run)
        speech.speak(origin, provenance, run.settings, request, run.weights(networks.LEARNER))

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return is_checkpoint(folder)

    @classmethod
    def sample_pretrained(
        cls, model: str, arguments: Sequence[str], request: SampleRequest
    ) -> None:
        speech.speak_from_checkpoint(model, arguments, request)

    @classmethod
    def workload(cls, settings: TTSSettings, cluster: Cluster) -> Workload:
        return make_workload(settings, cluster)
