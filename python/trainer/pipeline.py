"""URSA models from Python, in the manner of a diffusers pipeline. docs/sampling.md has examples."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from trainer.commands.runs import Choice, find_model, open_run
from trainer.errors import UserError
from trainer.models.family import SampleRequest
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.generation import Generation, Model

__all__ = ["URSAOutput", "URSAPipeline"]

_File = str | PathLike[str]
_Frame = Image | NDArray[np.uint8]


class URSAOutput:
    """Samples in the order of their prompts, with each prompt's together."""

    def __init__(self, codes: torch.Tensor, model: Model) -> None:
        # [samples, latent frames, rows, columns], on the pipeline's device.
        self.codes = codes
        self._model = model

    @cached_property
    def frames(self) -> NDArray[np.uint8]:
        """[samples, frames, height, width, 3]. They are decoded when first asked for."""
        return np.stack([self._model.decoder.clip(grid) for grid in self.codes])


class URSAPipeline:
    """Turns prompts into the videos or pictures that `python -m trainer sample` would write."""

    def __init__(
        self, open_on: Callable[[torch.device], Model], weights: str | None, held: ExitStack
    ) -> None:
        """Use `from_pretrained`."""
        weakref.finalize(self, held.close)  # Weights are read at the first call on each device.
        self._open_on, self._weights = open_on, weights
        self._model = open_on(torch.device("cpu"))

    @classmethod
    def from_pretrained(
        cls,
        model: _File,
        *,
        weights: _File | None = None,
        step: int | None = None,
        best: bool = False,
        ema: bool = False,
        overrides: Sequence[str] = (),
    ) -> Self:
        """A teacher or an export, by folder or hub id, or a run. It starts on the CPU.

        `weights`, such as a student.pt, replace a model's own. The rest apply to a run: they choose
        its checkpoint, and change its settings, as in `["distill.teacher_ckpt=/new/place"]`.
        """
        choice = Choice(step, best, ema, None if weights is None else str(weights))
        held = ExitStack()
        found = find_model(str(model), overrides, choice, held)
        if isinstance(found, Path):
            recipe, run = open_run(found, overrides, choice, held)
            if not (read := getattr(recipe, "ursa_weights", None)):
                raise UserError(f"{model} is a {run.settings.recipe} run, and has no URSA model.")
            return cls(lambda device: Model(*read(run, device)), None, held)
        if found.arguments:
            raise UserError(f"{found.arguments[0]} does not apply to {found.model.name}.")

        def open_on(device: torch.device) -> Model:
            checkpoint = URSACheckpoint(found.model.name, device, weights=found.model.weights)
            return Model(checkpoint, checkpoint.sampling)

        return cls(open_on, found.model.weights, held)

    @property
    def device(self) -> torch.device:
        return self._model.checkpoint.device

    def to(self, device: str | torch.device) -> Self:
        """Weights are read onto the device at the next call: in bf16 on a GPU that has it."""
        if torch.device(device) != self.device:
            self._model = self._open_on(torch.device(device))
        return self

    def compile(self) -> Self:
        """Run the transformer's blocks through `torch.compile`, from the next call on."""
        open_on = self._open_on
        self._open_on = lambda device: replace(open_on(device), compiled=True)
        self._model = self._open_on(self.device)
        return self

    def __call__(
        self,
        prompt: str | Sequence[str],
        *,
        image: _File | _Frame | None = None,
        video: _File | NDArray[np.uint8] | Sequence[_Frame] | None = None,
        video_frames: int | None = None,
        cond_noise_scale: float | None = None,
        negative_prompt: str | None = None,
        motion_score: float | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        max_prompt_length: int | None = None,
        samples_per_prompt: int = 1,
        seed: int = 0,
        batch_size: int = 1,
    ) -> URSAOutput:
        """None leaves a choice to what was recorded with the weights.

        Every sample starts from `image`, or from the last `video_frames` of `video`, if given.
        """
        if not isinstance(negative_prompt, str | None):
            raise UserError("negative_prompt is one text, for all the prompts.")
        request = SampleRequest(
            prompts=[prompt] if isinstance(prompt, str) else list(prompt),
            output=Path(),
            weights=self._weights,
            image=image,
            video=video,
            video_frames=video_frames,
            condition_noise=cond_noise_scale,
            negative_prompt=negative_prompt,
            motion=motion_score,
            steps=num_inference_steps,
            guidance=guidance_scale,
            frames=num_frames,
            height=height,
            width=width,
            prompt_length=max_prompt_length,
            samples_per_prompt=samples_per_prompt,
            seed=seed,
            batch_size=batch_size,
        )
        if not request.prompts:
            raise UserError("There are no prompts to sample.")
        generation = Generation(self._model, request)
        made = {
            sample: codes
            for batch in request.batches()
            for sample, codes in zip(batch, generation.codes(batch), strict=True)
        }
        return URSAOutput(torch.stack([made[sample] for sample in sorted(made)]), self._model)
