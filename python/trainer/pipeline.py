"""URSA models from Python, in the manner of a diffusers pipeline. docs/sampling.md has examples."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image

from trainer.commands.open_model import Choice, open_model
from trainer.compute.world import World
from trainer.config.settings import KernelSettings
from trainer.errors import UserError
from trainer.models.family import SampleRequest
from trainer.models.ursa.family import Generation, URSAModel

__all__ = ["URSAOutput", "URSAPipeline"]

_File = str | PathLike[str]
_Frame = Image | NDArray[np.uint8]


class URSAOutput:
    """Samples in the order of their prompts, with each prompt's together."""

    def __init__(self, codes: torch.Tensor, model: URSAModel) -> None:
        # [samples, latent frames, rows, columns], on the pipeline's device.
        self.codes = codes
        self._model = model

    @cached_property
    def frames(self) -> NDArray[np.uint8]:
        """The pixels, [samples, frames, height, width, 3]. They are decoded when first read."""
        return np.stack([self._model.decoder.clip(grid) for grid in self.codes])


class URSAPipeline:
    """Turns prompts into the videos or pictures that `python -m trainer sample` would write."""

    def __init__(self, model: URSAModel, held: ExitStack) -> None:
        """Use `from_pretrained`."""
        weakref.finalize(self, held.close)  # Weights are read at the first call on each device.
        self._model = replace(model, kernels=KernelSettings())

    @classmethod
    def from_pretrained(
        cls,
        model: _File,
        *,
        weights: _File | None = None,
        step: int | None = None,
        best: bool | None = None,
        ema: bool = False,
        overrides: Sequence[str] = (),
    ) -> Self:
        """Open a run, or a teacher or an export by its folder or hub id. It starts on the CPU.

        `weights`, such as a student.pt, replace a model's own. `step`, `best` and `ema` choose a
        run's weights: by default those of its best step, and with `best=False` the newest.
        `overrides` are the command's settings, as in `["distill.teacher_ckpt=DIR"]`.
        """
        choice = Choice(step, best, ema, None if weights is None else str(weights), overrides)
        held = ExitStack()
        opened, run = open_model(str(model), choice, held)
        if not isinstance(opened, URSAModel):
            raise UserError(f"{model} has no URSA model.")
        if not run and opened.kernels != KernelSettings():
            raise UserError("The pipeline takes no training settings. To compile, call compile().")
        return cls(opened, held)

    @property
    def device(self) -> torch.device:
        return self._model.checkpoint.device

    def to(self, device: str | torch.device) -> Self:
        """Move to a device. Weights are read at the next call, in bf16 on a GPU that has it."""
        if torch.device(device) != self.device:
            self._model = self._model.on(torch.device(device))
        return self

    def compile(self) -> Self:
        """Run the transformer's blocks through `torch.compile`, from the next call on."""
        self._model = replace(self._model, kernels=KernelSettings(compile=True))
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
        corrected_jumps: bool = False,
        guidance_scale: float | None = None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        max_prompt_length: int | None = None,
        samples_per_prompt: int = 1,
        seed: int = 0,
        batch_size: int = 1,
    ) -> URSAOutput:
        """Sample the prompts. None leaves a choice to what was recorded with the weights.

        Every sample starts from `image`, or from the last `video_frames` of `video`, if given.
        """
        if not isinstance(negative_prompt, str | None):
            raise UserError("negative_prompt is one text, for all the prompts.")
        request = SampleRequest(
            prompts=[prompt] if isinstance(prompt, str) else list(prompt),
            world=World(device=self.device),
            image=cast(Any, image),
            video=cast(Any, video),
            video_frames=video_frames,
            condition_noise=cond_noise_scale,
            negative_prompt=negative_prompt,
            motion=motion_score,
            steps=num_inference_steps,
            corrected_jumps=corrected_jumps,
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
