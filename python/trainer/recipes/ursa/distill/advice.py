"""What to tell the user about settings that are valid, but may not do what they expect."""

import json

from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.decoders import DecoderFolder
from trainer.models.ursa.decoders.palette import PaletteDecoder
from trainer.recipes.ursa.distill.settings import DiMOSettings, DistillSettings

_HIGH_GUIDANCE = 4
_TARGET_ONLY = ["pool_steps", "target_steps", "target_lr", "target_kl_share"]
_PAIRING_ONLY = ["pairing_lr"]
_DIRECT_ONLY = [
    "lambda_kd",
    "lambda_kd_uncond",
    "kd_min_t",
    "teacher_cfg_prob",
    "teacher_cfg_warmup_steps",
]


def advise(settings: DistillSettings, teacher: URSACheckpoint) -> None:
    dimo = settings.distill
    if teacher.decoder.kind is not PaletteDecoder:  # The demos depart on purpose.
        if teacher.sampling_file:
            _warn_of_departures(dimo, teacher)
        else:
            _warn_outside_usual_regime(settings, teacher.decoder)
    if dimo.motion_column and dimo.motion_score is None:
        log.warning(
            "The student learns prompts with the scores of distill.motion_column, but is evaluated "
            "and sampled without one. distill.motion_score=9, say, gives it one."
        )
    if settings.evaluation.image_model and not settings.evaluates:
        log.warning("This run has no evaluation, so only `eval` will use evaluation.image_model.")
    if settings.prompt_dataloader.shuffle_buffer:
        log.info(
            "Prompts get one global shuffle, which supersedes "
            "prompt_dataloader.shuffle_files and shuffle_buffer."
        )
    _advise_on_method(dimo)
    draws_the_pool = dimo.target_samples and not dimo.pool_steps
    if dimo.teacher_steps and not (draws_the_pool or settings.evaluates):
        log.warning(
            "distill.teacher_steps does nothing in a run with no evaluation, unless it has a pool "
            "and no distill.pool_steps."
        )
    if not dimo.bridge_weight:
        log.warning("distill.lambda_pg is 0: the aux is not trained, so its settings do nothing.")
    if dimo.tau != dimo.student_temperature == 1:
        log.warning(
            f"distill.tau is {dimo.tau:g}, but samplers run the student at temperature 1. "
            "distill.student_temperature changes that."
        )
    if dimo.pairing_steps >= settings.training.max_train_steps:
        log.warning("The run ends within its distill.pairing_steps, before any distillation.")
    run_length = settings.training.max_train_steps
    if (warmup := settings.lr_scheduler.params.warmup(run_length)) > run_length:
        log.info(f"The run ends before the learning rate's warm-up of {warmup} steps does.")


def refuse_double_guidance(dimo: DiMOSettings, teacher: URSACheckpoint) -> None:
    if teacher.sampling.student_mode == "baked" and dimo.teacher_scale > 1:
        raise UserError(
            f"{teacher.sampling_file} says that this teacher has its guidance baked in, so a scale "
            f"of {dimo.teacher_scale:g} would apply it twice. Set distill.teacher_cfg_scale=1."
        )


def _advise_on_method(dimo: DiMOSettings) -> None:
    if dimo.target_samples:
        log.info("The target holds the guidance, so the student is baked and has no KL terms.")
        idle, proviso = _DIRECT_ONLY, "when distill.target_samples is 0"
    else:
        idle, proviso = _TARGET_ONLY, "with distill.target_samples above 0"
        if dimo.teacher_scale >= _HIGH_GUIDANCE:
            log.info(
                f"At guidance {dimo.teacher_scale:g}, direct distillation settles away from the "
                "teacher's samples. distill.target_samples=N fits a target to them first, and "
                "comes nearer: see `python -m trainer configs ursa_1.7b_video_1step`."
            )
    _warn_if_given(dimo, idle, proviso)
    if not dimo.pairing_steps:
        _warn_if_given(dimo, _PAIRING_ONLY, "with distill.pairing_steps above 0")


def _warn_if_given(dimo: DiMOSettings, idle: list[str], proviso: str) -> None:
    if given := [name for name in idle if getattr(dimo, name) != getattr(DiMOSettings, name)]:
        log.warning(f"These apply only {proviso}: {', '.join(f'distill.{n}' for n in given)}.")


def _warn_of_departures(dimo: DiMOSettings, teacher: URSACheckpoint) -> None:
    record, used = teacher.sampling, vars(dimo) | {"teacher_cfg_scale": dimo.teacher_scale}
    own = record.as_settings() | {"teacher_steps": record.num_inference_steps}
    used["teacher_steps"] = dimo.teacher_steps or record.num_inference_steps
    departures = [
        f"distill.{name} is {json.dumps(used[name])}, not {json.dumps(value)}"
        for name, value in own.items()
        if used[name] != value
    ]
    if departures:
        log.warning(f"The run departs from {teacher.sampling_file}: {'; '.join(departures)}.")


def _warn_outside_usual_regime(settings: DistillSettings, decoder: DecoderFolder) -> None:
    dimo, native = settings.distill, decoder.native_size
    size = (dimo.num_frames, dimo.height, dimo.width)
    if dimo.teacher_scale == 1:
        log.warning(
            "The teacher runs at guidance 1, but URSA needs guidance. Its usual "
            "setting is distill.enable_teacher_cfg=true with teacher_cfg_scale=7."
        )
    if native[0] == 1 and dimo.num_frames > 1:
        log.warning(
            f"The teacher is an image model (its tokenizer is IBQ), but distill.num_frames is "
            f"{dimo.num_frames}. It was never trained on several frames; video needs FSQ320."
        )
    if size != native:
        log.warning(
            f"The size {'×'.join(map(str, size))} is not the teacher's usual one, "
            f"{'×'.join(map(str, native))} (frames × height × width)."
        )
