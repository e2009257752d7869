"""From prompts to codes, as both the `sample` command and the Python pipeline do it."""

import dataclasses
import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.config.settings import Backend
from trainer.errors import UserError
from trainer.io.weights import tensor_digest
from trainer.models.family import Batch, SampleRequest
from trainer.models.pretrained import digest
from trainer.models.ursa.checkpoint import (
    CODEBOOK_FILE,
    SAMPLING_FILE,
    SamplingRecord,
    URSACheckpoint,
)
from trainer.models.ursa.conditioning import given_clip, given_noise
from trainer.models.ursa.decoders.blocks import Decoder, Encoder
from trainer.models.ursa.departures import warn_of_prompts, warn_of_settings
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.prompts import has_motion_prefix, motion_prefix, with_motion
from trainer.models.ursa.sampler import Sampler
from trainer.models.ursa.transformer import URSA

_FINGERPRINTED_PER_TENSOR = 4096


def make_sampler(
    checkpoint: URSACheckpoint,
    network: URSA,
    record: SamplingRecord,
    adapter: str | None = None,
    backend: Backend = "auto",
) -> Sampler:
    return Sampler(
        network=network,
        path=checkpoint.path,
        grid=checkpoint.decoder.config.grid(record.num_frames, record.height, record.width),
        steps=record.num_inference_steps,
        student_times=tuple(record.times) if record.times else None,
        guidance=record.guidance_scale,
        guidance_until=record.guidance_trunc,
        negative_ids=checkpoint.tokenizer.encode(
            [record.negative_prompt], record.max_prompt_length
        ),
        adapter=adapter,
        backend=backend,
    )


@dataclasses.dataclass
class Model:
    """Each network is loaded when it is first needed."""

    checkpoint: URSACheckpoint
    recorded: SamplingRecord
    # In place of the checkpoint's own.
    weights: Callable[[str], Tensor] | None = None
    compiled: bool = False

    @cached_property
    def network(self) -> URSA:
        return self.checkpoint.load(self.weights, compiled=self.compiled)

    @cached_property
    def decoder(self) -> Decoder:
        return self.checkpoint.decoder.load(self.checkpoint.device)

    @cached_property
    def encoder(self) -> Encoder:
        return self.checkpoint.decoder.load_encoder(self.checkpoint.device)

    def fingerprint(self) -> str:
        """The same for a run and its export, and on any device."""
        checkpoint = self.checkpoint
        parts = (checkpoint.decoder.fingerprint(), checkpoint.tokenizer.fingerprint())
        sampled = hashlib.sha256(repr((*parts, checkpoint.path.config)).encode())
        for _, weight in sorted(self.network.state_dict().items()):
            stride = weight.numel() // _FINGERPRINTED_PER_TENSOR | 1
            sampled.update(weight.flatten()[::stride].bfloat16().float().cpu().numpy().tobytes())
        return sampled.hexdigest()[:16]

    def content_digest(self) -> str:
        """Like `fingerprint`, but of every weight, as bf16 holds it, and of the codebook."""
        weights = self.network.state_dict()
        network = {name: tensor_digest(weight.bfloat16()) for name, weight in weights.items()}
        codebook = hashlib.sha256((self.checkpoint.folder / CODEBOOK_FILE).read_bytes()).hexdigest()
        return digest([network, codebook, self.checkpoint.decoder.content_digest()])[:16]


class Generation:
    """A request, checked against a model before its transformer is loaded."""

    def __init__(self, model: Model, request: SampleRequest) -> None:
        self._model, checkpoint = model, model.checkpoint
        self.record = record = _as_requested(model.recorded, request, checkpoint.path)
        size = record.num_frames, record.height, record.width
        checkpoint.decoder.check_size(*size)
        self.is_video = checkpoint.decoder.config.grid(*size)[0] > 1
        self._clip = given_clip(request, record, checkpoint.decoder.config)
        self._noise = given_noise(request, record)
        self._given = None if self._clip is None else model.encoder.codes(self._clip)
        if self._given is not None and self._given.max() >= checkpoint.config.lm_head_size:
            raise UserError(
                f"{checkpoint.folder}: vae/ gives code {int(self._given.max())}, but the "
                f"transformer knows only {checkpoint.config.lm_head_size}. They do not match."
            )
        warn_of_settings(model.recorded, record, 0 if self._given is None else len(self._given))
        is_guess = checkpoint.has_bare_weights and model.recorded is checkpoint.sampling
        if is_guess and not (request.steps and request.guidance):
            raise UserError(
                f"{request.weights} has no {SAMPLING_FILE} beside it to say how it is sampled. "
                "Put that file back, or give num_inference_steps and guidance_scale."
            )
        self.prompts = _prefixed(request.prompts, record.motion_score)
        length = record.max_prompt_length
        self._prompt_ids = checkpoint.tokenizer.encode(self.prompts, length)
        warn_of_prompts(
            checkpoint.tokenizer.are_cut(self.prompts, length),
            f"lose their end beyond {length} tokens (--prompt-length).",
        )

    def settings(self) -> dict[str, Any]:
        """What shapes a sample, besides the model, the prompt and the seed."""
        if self._clip is None:
            return self.record.as_stored()
        pixels = hashlib.sha256(self._clip.tobytes()).hexdigest()[:16]
        condition = {"frames": len(self._clip), "noise": self._noise, "pixels": pixels}
        return self.record.as_stored() | {"condition": condition}

    def codes(self, batch: Batch) -> Tensor:
        """[B, *grid]."""
        draws, given = Draws(batch.seed, 0, batch.places), None
        if self._given is not None:
            given = self._given.long().repeat(len(batch), 1, 1, 1)
            if (time := 1 - self._noise) < 1:  # Not shifted, unlike the sampler's times.
                times, key = np.full(len(batch), time), draws.key("given frames")
                given = self._sampler.path.corrupt(given, times, key)
        return self._sampler.sample(self._prompt_ids[list(batch.places)], draws, given)

    @cached_property
    def _sampler(self) -> Sampler:
        return make_sampler(self._model.checkpoint, self._model.network, self.record)


def _prefixed(prompts: list[str], score: float | None) -> list[str]:
    if not (prefix := motion_prefix(score)):
        return prompts
    have_own = list(map(has_motion_prefix, prompts))
    warn_of_prompts(have_own, f"already have a motion prefix, and keep it in place of {prefix!r}.")
    return [with_motion(prompt, score) for prompt in prompts]


def _as_requested(
    record: SamplingRecord, request: SampleRequest, path: MetricPath
) -> SamplingRecord:
    asked = {
        "num_inference_steps": request.steps,
        "guidance_scale": request.guidance,
        "negative_prompt": request.negative_prompt,
        "motion_score": request.motion,
        "num_frames": request.frames,
        "height": request.height,
        "width": request.width,
        "max_prompt_length": request.prompt_length,
    }
    given: dict = {name: value for name, value in asked.items() if value is not None}
    if record.times and request.steps and request.steps != len(record.times):
        given["times"] = path.times(request.steps)
    return dataclasses.replace(record, **given)
