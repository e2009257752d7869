"""URSA's models as the commands and the pipeline use them: opened, sampled and exported."""

import dataclasses
import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.config.settings import KernelSettings
from trainer.errors import UserError
from trainer.io.files import digest, write_json
from trainer.io.media import write_clip
from trainer.io.terminal import progress_bar
from trainer.io.weights import tensor_digest
from trainer.models.benchmark_folder import BenchmarkFolder
from trainer.models.family import Batch, Description, Model, Sample, SampleRequest
from trainer.models.lora import WholeReader
from trainer.models.ursa import standalone
from trainer.models.ursa.checkpoint import CODEBOOK_FILE, URSACheckpoint, is_checkpoint
from trainer.models.ursa.decoders.blocks import Decoder, Encoder
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.prompts import has_motion_prefix, motion_prefix, with_motion
from trainer.models.ursa.request import given_clip, given_noise, warn_of_prompts, warn_of_settings
from trainer.models.ursa.sampler import FEWEST_STEPS_WITH_A_JUMP, Sampler
from trainer.models.ursa.settings import SamplingRecord
from trainer.models.ursa.transformer import URSA
from trainer.runs.folder import RunFolder

_FINGERPRINTED_PER_TENSOR = 4096


@dataclasses.dataclass
class URSAModel(Model):
    """A teacher or a student. Each network is loaded when it is first needed."""

    options = (
        *("weights", "layout", "format", "fps", "steps", "guidance", "negative_prompt", "motion"),
        *("frames", "height", "width", "prompt_length", "corrected_jumps"),
        *("image", "video", "video_frames", "condition_noise"),
    )

    checkpoint: URSACheckpoint
    # These two replace the checkpoint's own.
    record: SamplingRecord | None = None
    trained: WholeReader | None = None
    kernels: KernelSettings = Model.kernels
    # For the model card: how it was made, as in "It was ...".
    method: str | None = None

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return is_checkpoint(folder)

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        checkpoint = URSACheckpoint(name, torch.device("cpu"), weights=weights)
        record, kernels = standalone.describe(checkpoint, overrides)
        return cls(checkpoint, record, kernels=kernels)

    def on(self, device: torch.device) -> Self:
        return dataclasses.replace(self, checkpoint=self.checkpoint.on(device))

    @property
    def recorded(self) -> SamplingRecord:
        return self.record or self.checkpoint.sampling

    @property
    def read(self) -> WholeReader:
        return self.trained or self.checkpoint.weights.read

    @cached_property
    def network(self) -> URSA:
        return self.checkpoint.load(self.read, compiled=self.kernels.compile)

    @cached_property
    def decoder(self) -> Decoder:
        return self.checkpoint.decoder.load(self.checkpoint.device)

    @cached_property
    def encoder(self) -> Encoder:
        return self.checkpoint.decoder.load_encoder(self.checkpoint.device)

    def sample(self, request: SampleRequest) -> None:
        """Fill a benchmark's folder, or add numbered files, each with a JSON file of settings."""
        model = self.on(request.world.device)
        generation = Generation(model, request)
        settings = {"seed": request.seed, **generation.settings()}
        suffix = request.format or ("mp4" if generation.is_video else "png")

        def write(files: Mapping[Sample, Path]) -> None:
            batches = request.batches(list(files))
            with progress_bar("sampling", sum(map(len, batches))) as advance:
                for batch in batches:
                    decoder = model.decoder  # A fault in it should show before minutes of sampling.
                    for sample, codes in zip(batch, generation.codes(batch), strict=True):
                        write_clip(files[sample], decoder.clip(codes), request.fps)
                        if not request.layout:
                            made = {"prompt": generation.prompts[sample.place]}
                            index = {"index": sample.place, "sample": sample.number}
                            write_json(request.file(sample, ".json"), made | index | settings)
                        advance(str(files[sample]))

        if not (benchmark := request.layout):
            return write({each: request.file(each, f".{suffix}") for each in request.samples()})
        if suffix != benchmark.format:
            raise UserError(
                f"--layout {benchmark.name} takes {benchmark.format} files, not {suffix}. "
                "Check the model, and --frames."
            )
        identity = {"model": model.fingerprint(), "model_content": model.content_digest()}
        settings |= {**identity, "fps": request.fps}
        with BenchmarkFolder(request, benchmark).missing(settings) as files:
            write(files)

    def describe(self) -> Description:
        record, checkpoint = self.recorded, self.checkpoint
        steps, is_video = record.num_inference_steps, record.num_frames > 1
        size = f"{record.num_frames} frames of " * is_video + f"{record.height}×{record.width}"
        draws = f"draws {size} pixels in {steps} step{'s' * (steps > 1)}"
        origin = (
            "distilled from its teacher" if record.is_distilled else "trained on grids of codes"
        )
        is_changed = self.trained or checkpoint.other_weights
        return Description(
            title="An URSA student" if record.is_distilled else "An URSA model",
            method=f"It was {self.method or origin}, and {draws}." if is_changed else None,
            base=checkpoint.name,
            base_folder=checkpoint.folder,
            base_role="Teacher" if record.is_distilled else "Base model",
            task="text-to-video" if is_video else "text-to-image",
            usage="from trainer.pipeline import URSAPipeline\n\n"
            'pipe = URSAPipeline.from_pretrained("MODEL")\n'
            'frames = pipe("a fox runs through snow").frames',
        )

    def export(self, folder: Path) -> None:
        """Write a whole checkpoint in URSA's layout. A student's also has its `student.pt`."""
        self.require_description()
        weights = self.state_dict()
        self.checkpoint.copy_with(weights, folder)
        if self.record:
            self.record.write(folder)
        if self.recorded.is_distilled:
            save_state_dict(weights, folder / "student.pt")

    def evaluate(self, overrides: dict[str, str], output: Path) -> Path:
        return standalone.evaluate(self.checkpoint, overrides, RunFolder(output))

    def state_dict(self) -> dict[str, Tensor]:
        return {name: self.read(name) for name in URSA(self.checkpoint.config).state_dict()}

    def require_description(self, advice: str = "") -> None:
        """Refuse bare weights that have no sampling settings."""
        if self.checkpoint.has_bare_weights and not self.record:
            raise standalone.undescribed(self.checkpoint, standalone.IF_NO_STUDENT + advice)

    def fingerprint(self) -> str:
        """Hash a sample of the weights, alike for a run and its export and on any device."""
        checkpoint = self.checkpoint
        parts = (checkpoint.decoder.fingerprint(), checkpoint.tokenizer.fingerprint())
        sampled = hashlib.sha256(repr((*parts, checkpoint.path.config)).encode())
        for _, weight in sorted(self.network.state_dict().items()):
            stride = weight.numel() // _FINGERPRINTED_PER_TENSOR | 1
            sampled.update(weight.flatten()[::stride].bfloat16().float().cpu().numpy().tobytes())
        return sampled.hexdigest()[:16]

    def content_digest(self) -> str:
        """Hash every weight, as bf16 holds it, with the codebook and the decoder."""
        weights = self.network.state_dict()
        network = {name: tensor_digest(weight.bfloat16()) for name, weight in weights.items()}
        codebook = hashlib.sha256((self.checkpoint.folder / CODEBOOK_FILE).read_bytes()).hexdigest()
        return digest([network, codebook, self.checkpoint.decoder.content_digest()])[:16]


class Generation:
    """A request, checked against a model before its transformer is loaded."""

    def __init__(self, model: URSAModel, request: SampleRequest) -> None:
        self._model, checkpoint = model, model.checkpoint
        # A student of 2 or 4 steps has a sampler of its own, which the two options do not choose.
        if not (request.guidance and request.steps not in (None, 2, 4)):
            model.require_description(" For 1 step, or a teacher, --steps and --guidance will do.")
        self.record = record = _as_requested(model.recorded, request, checkpoint.path)
        if record.times or record.num_inference_steps < FEWEST_STEPS_WITH_A_JUMP:
            request.refuse("corrected_jumps", making="a student, nor to 1 or 2 --steps")
        self._corrected_jumps = request.corrected_jumps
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
        self.prompts = _prefixed(request.prompts, record.motion_score)
        length = record.max_prompt_length
        self._prompt_ids = checkpoint.tokenizer.encode(self.prompts, length)
        warn_of_prompts(
            checkpoint.tokenizer.are_cut(self.prompts, length),
            f"lose their end beyond {length} tokens (--prompt-length).",
        )

    def settings(self) -> dict[str, Any]:
        """Return what shapes a sample, besides the model, the prompt and the seed."""
        settings = self.record.as_stored()
        if self._corrected_jumps:
            settings["corrected_jumps"] = True
        if self._clip is None:
            return settings
        pixels = hashlib.sha256(self._clip.tobytes()).hexdigest()[:16]
        condition = {"frames": len(self._clip), "noise": self._noise, "pixels": pixels}
        return settings | {"condition": condition}

    def codes(self, batch: Batch) -> Tensor:
        """Sample a batch, and return its codes [B, *grid]."""
        draws, given = Draws(batch.seed, 0, batch.places), None
        if self._given is not None:
            given = self._given.long().repeat(len(batch), 1, 1, 1)
            if (time := 1 - self._noise) < 1:  # Not shifted, unlike the sampler's times.
                times, key = np.full(len(batch), time), draws.key("given frames")
                given = self._sampler.path.corrupt(given, times, key)
        return self._sampler.sample(self._prompt_ids[list(batch.places)], draws, given)

    @cached_property
    def _sampler(self) -> Sampler:
        sampler = Sampler.of(self._model.checkpoint, self._model.network, self.record)
        return dataclasses.replace(sampler, corrected_jumps=self._corrected_jumps)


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


def save_state_dict(weights: dict[str, Tensor], path: Path) -> None:
    try:
        torch.save(weights, path)
    except RuntimeError as error:  # How torch reports a full disk.
        raise OSError(str(error)) from None
