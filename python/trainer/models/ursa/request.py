"""Read a sample request's given frames, and warn where it departs from the model's training."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from trainer.errors import UserError
from trainer.io.media import Clip
from trainer.io.pictures import UnusableError, as_shown
from trainer.io.terminal import log
from trainer.models.family import SampleRequest
from trainer.models.ursa.decoders.blocks import DecoderConfig
from trainer.models.ursa.settings import SamplingRecord

# URSA's code continues a video from so many latent frames, with this much noise.
_CONTINUED_FRAMES, _CONTINUATION_NOISE = 4, 0.1


def given_clip(request: SampleRequest, record: SamplingRecord, vae: DecoderConfig) -> Clip | None:
    if request.video is None:
        request.refuse("video_frames", making="sampling without --video")
        if request.image is None:
            request.refuse("condition_noise", making="sampling without --image or --video")
            return None
    elif request.image is not None:
        raise UserError("Give --image or --video, not both.")
    # Only here, so that training runs on a machine without PyAV.
    from trainer.io.footage import Framing, framed, read_clip, read_ending

    length, rows, columns = vae.grid(record.num_frames, record.height, record.width)
    usual = 1 if request.video is None else record.given_frames or _CONTINUED_FRAMES
    frames, height, width = vae.size((max(1, min(usual, length - 1)), rows, columns))
    frames = request.video_frames or frames
    if (frames - 1) % vae.temporal_stride:
        raise UserError(
            f"--video-frames must be 1 more than a multiple of {vae.temporal_stride}, not {frames}."
        )
    if vae.grid(frames, height, width)[0] >= length:
        raise UserError(
            f"With {frames} given frames, a sample of {record.num_frames} has none left to make. "
            "--image and --video need a video model, and enough --frames."
        )
    framing = Framing(frames=frames, height=height, width=width, fps=request.fps)
    source: Any = request.image if request.video is None else request.video
    if isinstance(source, str | os.PathLike):
        read = read_clip if request.video is None else read_ending
        try:
            clip = read(Path(source).expanduser(), framing)
        except UnusableError as error:
            raise UserError(f"{error}.") from None
    elif isinstance(request.video, Image.Image):
        raise UserError("A video is a file or a list of frames. Give one picture as image=.")
    else:
        pictures = [source] if request.video is None else source[-frames:]
        clip = np.array([framed(as_shown(_as_picture(one)), framing) for one in pictures])
    if len(clip) < frames:
        raise UserError(f"--video has {len(clip)} frames, and --video-frames is {frames}.")
    return clip


def given_noise(request: SampleRequest, record: SamplingRecord) -> float:
    """Return the noise to add to the given frames. A student learns from clean ones."""
    if request.condition_noise is not None:
        return request.condition_noise
    return 0.0 if request.video is None or record.given_frames else _CONTINUATION_NOISE


def _as_picture(pixels: Any) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    array = np.asarray(pixels)
    if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size:
        raise UserError(
            "A frame must be a PIL image or uint8 [height, width, 3], "
            f"not {array.dtype} {list(array.shape)}."
        )
    return Image.fromarray(array)


def warn_of_settings(recorded: SamplingRecord, used: SamplingRecord, given_frames: int) -> None:
    """Warn of settings that a student was not trained for. `given_frames` are latent frames."""
    if used.guidance_scale <= 1 and used.negative_prompt != recorded.negative_prompt:
        log.warning("--negative-prompt has no effect at guidance 1.")
    if not (recorded.student_mode or recorded.is_distilled):
        return
    if recorded.student_mode == "baked" and used.guidance_scale > 1:
        log.warning(
            "Guidance would be applied twice: this student has the teacher's baked in, and "
            f"--guidance {used.guidance_scale:g} multiplies it. It is meant to run at 1."
        )
    elif used.guidance_scale != recorded.guidance_scale:
        log.warning(f"This student was trained to run at guidance {recorded.guidance_scale:g}.")
    if recorded.is_distilled and used.num_inference_steps != recorded.num_inference_steps:
        log.warning(
            f"This student was trained for --steps {recorded.num_inference_steps}, "
            f"not {used.num_inference_steps}. More steps need not make it better."
        )
    if used.guidance_scale > 1 and used.negative_prompt != recorded.negative_prompt:
        log.warning(
            f"This student was trained with the negative prompt {recorded.negative_prompt!r}."
        )
    if _size(used) != _size(recorded):
        log.warning(f"This student was trained at the size {_size(recorded)}, not {_size(used)}.")
    if used.max_prompt_length != recorded.max_prompt_length:
        log.warning(
            f"This student was trained for --prompt-length {recorded.max_prompt_length}, "
            f"not {used.max_prompt_length}. It sees the padding too."
        )
    if given_frames and not recorded.given_frames:
        log.warning(
            "This student was not trained to start from given frames, and may ignore them. "
            "That takes distill.image_to_video=true."
        )
    elif given_frames != recorded.given_frames:
        log.warning(
            f"This student was trained to start from {recorded.given_frames} given latent frame, "
            f"as --image provides, and gets {given_frames}."
        )


def warn_of_prompts(are_affected: Sequence[bool], how: str) -> None:
    if count := sum(are_affected):
        log.warning(f"{count:,} of the prompts, first number {are_affected.index(True) + 1}, {how}")


def _size(record: SamplingRecord) -> str:
    return f"{record.num_frames}×{record.height}×{record.width}"
