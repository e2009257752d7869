"""Warnings that a sample will not be what was asked for, or what the weights were trained for."""

from collections.abc import Sequence

from trainer.io.terminal import log
from trainer.models.ursa.settings import SamplingRecord


def warn_of_settings(recorded: SamplingRecord, used: SamplingRecord, given_frames: int) -> None:
    """`given_frames` are latent frames."""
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
