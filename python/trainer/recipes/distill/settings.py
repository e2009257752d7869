"""Distillation's settings. docs/distillation.md explains each one."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Rule,
    Whole,
)
from trainer.config.settings import (
    AdapterSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError

Guidance = Annotated[float, Rule(lambda value: value >= 1, "at least 1")]
# Of the steps of the fit, and of pairing.
WARMUP_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class DiMOSettings(AdapterSettings):
    teacher_ckpt: Location
    prompt_source: DataSource
    num_frames: Fixed[Count] = 49
    height: Fixed[Count] = 320
    width: Fixed[Count] = 512
    max_prompt_length: Fixed[Count] = 320
    negative_prompt: Fixed[str] = ""
    motion_score: Fixed[NonNegative | None] = None
    batch_size_per_gpu: Count = 1

    student_steps: Fixed[Annotated[int, Rule(lambda value: value in (1, 2, 4), "1, 2 or 4")]] = 1
    student_mode: Fixed[Literal["guided", "baked"]] = "guided"
    # The student is sampled at this, and its saved weights have it in their head.
    student_temperature: Fixed[Positive] = 1.0
    # Null means what the teacher records, or else 50 for video and 25 for images.
    teacher_steps: Count | None = None

    # Zero distils the guided teacher directly.
    target_samples: Fixed[Whole] = 0
    target_steps: Fixed[Count] = 1000
    target_lr: Fixed[Positive] = 1e-5
    # So many of the run's first updates learn the pool's samples, at a rate of their own.
    pairing_steps: Fixed[Whole] = 0
    pairing_lr: Positive = 1e-5
    # How strongly each noise is also pulled toward the sample that it explains best.
    pairing_pull: NonNegative = 0.0
    reuse: Location | None = None

    lambda_pg: NonNegative = 1.0
    use_surrogate_grad: bool = False
    lambda_surr: NonNegative = 1.0
    lambda_kd: NonNegative = 1.0
    lambda_kd_uncond: NonNegative = 0.3
    lambda_ent: float = 0.0
    kd_min_t: Fraction = 0.25
    tau: Positive = 1.0
    tau_kd: Positive = 1.0

    enable_teacher_cfg: Fixed[bool] = True
    teacher_cfg_scale: Fixed[Guidance] = 7.0
    teacher_cfg_prob: Fraction = 1.0
    teacher_cfg_warmup_steps: Whole = 0
    teacher_cfg_trunc: Annotated[Fraction, Rule(lambda value: value > 0, "above 0")] = 0.9

    fake_rounds: Count = 2
    t_curriculum_steps: Whole = 0
    p_init_mix_ratio: Fraction = 0.0
    p_mix_corrupt_frac: Fraction = 0.2
    collapse_warn_frac: Fraction = 0.2
    aux_noise_std: Fixed[NonNegative] = 0.0
    grad_clip: NonNegative = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambda_ent:
            raise SettingError("lambda_ent", "must be 0: the method has no entropy bonus.")
        for name in ("reuse", "pairing_steps"):
            if getattr(self, name) and not self.target_samples:
                raise SettingError(name, "applies only with distill.target_samples above 0.")
        if self.target_samples and not self.bridge_weight:
            raise SettingError("lambda_pg", "must be above 0: a target is distilled by the bridge.")
        if not (self.bridge_weight or self.lambda_kd or self.uncond_weight):
            raise SettingError("lambda_pg", "and every other loss weight are 0: nothing to learn.")

    def of_updates(self) -> "DiMOSettings":
        """As the updates see them: a target has the guidance in it, and needs no KL terms."""
        if not self.target_samples:
            return self
        return replace(self, enable_teacher_cfg=False, student_mode="baked", lambda_kd=0.0)

    @property
    def teacher_scale(self) -> float:
        return self.teacher_cfg_scale if self.enable_teacher_cfg else 1.0

    @property
    def student_scale(self) -> float:
        """The guidance inside the generator, and so the one to sample the student at."""
        return self.teacher_scale if self.student_mode == "guided" else 1.0

    @property
    def reverse_weight(self) -> float:
        return self.lambda_surr if self.use_surrogate_grad else 0.0

    @property
    def bridge_weight(self) -> float:
        return self.lambda_pg + self.reverse_weight

    @property
    def uncond_weight(self) -> float:
        return self.lambda_kd_uncond if self.enable_teacher_cfg else 0.0


@dataclass(frozen=True, kw_only=True)
class PromptLoaderSettings(LoaderSettings):
    shuffle_files: bool = True
    shuffle_buffer: Whole = 0
    holdout: Fixed[Whole] = 0

    @property
    def shuffles(self) -> bool:
        return self.shuffle_files or self.shuffle_buffer > 0


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    # Steps between evaluations. Zero is none before the end.
    every: Whole = 0
    # Null means the held-out prompts.
    prompts: DataSource | None = None
    max_prompts: Count = 32
    samples_per_prompt: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 2
    # Null means distill.teacher_steps.
    teacher_steps: Count | None = None
    batch_size: Count = 1


@dataclass(frozen=True, kw_only=True)
class DistillSettings(Settings):
    distill: DiMOSettings
    optimizer_student: OptimizerSettings
    optimizer_aux: OptimizerSettings
    lr_scheduler: ScheduleSettings
    prompt_dataloader: PromptLoaderSettings
    evaluation: EvaluationSettings

    @property
    def has_unseen_prompts(self) -> bool:
        return bool(self.evaluation.prompts or self.prompt_dataloader.holdout)

    @property
    def evaluates(self) -> bool:
        """Whether training ends with an evaluation."""
        return self.has_unseen_prompts or self.evaluation.every > 0
