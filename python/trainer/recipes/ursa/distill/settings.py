"""Distillation's settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Text,
    Whole,
    up_to,
)
from trainer.config.settings import (
    AdapterSettings,
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    SamplerSteps,
    ScheduleSettings,
)
from trainer.errors import SettingError
from trainer.io.limits import MAX_SAMPLES
from trainer.models.ursa.settings import SamplingRecord, ScoreSettings, TeacherSettings
from trainer.recipes.ursa.settings import BaseModel, URSASettings

# Of the steps of the fit, and of pairing.
WARMUP_SHARE = 0.05
# In a run's folder: the settings that its pool and target are made with.
TARGET_RECORD = "target.json"


@dataclass(frozen=True, kw_only=True)
class DiMOSettings(AdapterSettings, TeacherSettings):
    prompt_source: DataSource
    """The prompts: a file, folder, glob, URL, list or prepared shards; or a weighted mixture, such
    as `{a.csv: 3, b.txt: 1}`."""
    motion_column: Fixed[Text | None] = None
    """The column with each training prompt's own motion score. `motion_score` is used where it is
    empty, and for evaluation and sampling."""
    batch_size_per_gpu: Count = 1
    """Prompts per micro-batch."""

    student_temperature: Fixed[Positive] = 1.0
    """The temperature to sample the student at, once pairing is over. It is folded into the saved
    weights."""

    target_samples: Fixed[Annotated[int, up_to(MAX_SAMPLES, least=0)]] = 0
    """The size of the pool: teacher samples on which a copy of it, the target, is fine-tuned and
    then distilled. 0 distils the teacher directly."""
    pool_steps: Fixed[SamplerSteps | None] = None
    """Draw the pool in so many steps of corrected jumps. Null draws it with URSA's own sampler, in
    `teacher_steps`."""
    target_steps: Fixed[Count] = 1000
    """The number of updates that fit the target to the pool."""
    target_lr: Fixed[Positive] = 1e-5
    """The peak learning rate of those updates."""
    target_kl_share: Fixed[Fraction] = 0.0
    """The share of their loss that is the KL divergence from the teacher's guided predictions. The
    rest is the cross-entropy to the pool's codes."""
    pairing_steps: Fixed[Whole] = 0
    """How many of the student's first updates are pairing, which teaches it the sample that the
    target makes of each noise."""
    pairing_lr: Positive = 1e-5
    """The peak learning rate of pairing."""
    reuse: Location | None = None
    """Another run's folder, to take a pool and target from."""
    rehearse: bool | None = None
    """Try every stage at full size before the first. Null does so in a new run that has over 15
    minutes of work before its student's first update."""
    image_to_video: Fixed[bool] = False
    """Train the student to continue a given first frame. The frames come from the pool."""

    lambda_pg: NonNegative = 1.0
    """The weight of the bridge: the gradient that the student gets from the difference between the
    teacher and the aux, a network that learns to denoise the student's samples."""
    use_surrogate_grad: bool = False
    """Add the gradient of the reverse KL divergence to the bridge."""
    lambda_surr: NonNegative = 1.0
    """The weight of that reverse gradient."""
    lambda_kd: NonNegative = 1.0
    """The weight of the KL term that keeps the student's guided predictions near the teacher's. It
    applies only without a target."""
    lambda_kd_uncond: NonNegative = 0.3
    """The same for its unconditional predictions. With both at 0, only DiMO's own loss is left."""
    lambda_ent: float = 0.0
    """Must be 0: the method has no entropy bonus."""
    kd_min_t: Fraction = 0.25
    """The KL terms apply from this time on, where 0 is pure noise and 1 is clean. Nearer to noise,
    they would blur the student's samples."""
    tau: Positive = 1.0
    """The temperature at which the student's samples are drawn in training."""
    tau_kd: Positive = 1.0
    """The softmax temperature in the bridge and the KL terms."""

    enable_teacher_cfg: Fixed[bool] = True
    """Use classifier-free guidance. False makes every scale 1, and drops the unconditional KL
    term."""
    teacher_cfg_prob: Fraction = 1.0
    """The chance that the teacher is guided for a given sample. It applies only without a
    target."""
    teacher_cfg_warmup_steps: Whole = 0
    """The steps over which that chance rises from 0."""

    fake_rounds: Count = 2
    """Updates of the aux per update of the student."""
    t_curriculum_steps: Whole = 0
    """Noise levels favour cleaner inputs at first, and cease to by this step; 0 is no such
    curriculum."""
    p_init_mix_ratio: Fraction = 0.0
    """The chance that the student starts from its sample of the previous update, instead of pure
    noise."""
    p_mix_corrupt_frac: Fraction = 0.2
    """The share of that sample's codes that are first replaced by random ones."""
    collapse_warn_frac: Fraction = 0.2
    """Warn when `code_entropy` falls below this share of its first value."""
    aux_noise_std: Fixed[NonNegative] = 0.0
    """The standard deviation of Gaussian noise that is added once to the aux's weights."""
    grad_clip: NonNegative = 1.0
    """Limit on each network's gradient norm; 0 is none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lambda_ent:
            raise SettingError("lambda_ent", "must be 0: the method has no entropy bonus.")
        for name in ("reuse", "pairing_steps", "image_to_video"):
            if getattr(self, name) and not self.target_samples:
                raise SettingError(name, "applies only with distill.target_samples above 0.")
        if self.image_to_video and self.num_frames == 1:
            raise SettingError("image_to_video", "needs distill.num_frames above 1.")
        if self.target_samples and not self.bridge_weight:
            raise SettingError("lambda_pg", "must be above 0: a target is distilled by the bridge.")
        if not (self.bridge_weight or self.lambda_kd or self.uncond_weight):
            raise SettingError("lambda_pg", "and every other loss weight are 0: nothing to learn.")

    def of_updates(self) -> "DiMOSettings":
        """Return the updates' settings: a target holds the guidance, and needs no KL terms."""
        if not self.target_samples:
            return self
        return replace(self, enable_teacher_cfg=False, student_mode="baked", lambda_kd=0.0)

    def temperature_after(self, updates: int) -> float:
        """Return the student's temperature. Pairing trains it for 1, and colder would blur it."""
        is_pairing = self.pairing_steps and updates <= self.pairing_steps
        return 1.0 if is_pairing else self.student_temperature

    @property
    def pool_motion_score(self) -> float | None:
        """The score to put before the pool's captions. None if they have a column's already."""
        return None if self.motion_column else self.motion_score

    @property
    def teacher_scale(self) -> float:
        return self.teacher_cfg_scale if self.enable_teacher_cfg else 1.0

    @property
    def is_baked(self) -> bool:
        return super().is_baked or self.target_samples > 0

    def student_record(self, times: Callable[[int], list[float]]) -> SamplingRecord:
        return replace(super().student_record(times), given_frames=int(self.image_to_video))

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
    """Shuffle all the prompts, globally."""
    shuffle_buffer: Whole = 0
    """Above 0, this turns on the same global shuffle. Its size has no effect."""

    @property
    def shuffles(self) -> bool:
        return self.shuffle_files or self.shuffle_buffer > 0


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(ScoreSettings, HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""
    patience: Whole = 2
    """Stop after so many evaluations in a row that are clearly worse than the best; 0 is never."""
    data: DataSource | None = None  # type: ignore[assignment]  # It may be a mixture too.
    """Prompts to evaluate on. If one is also in the pool, `eval` records `held_out: false`."""


@dataclass(frozen=True, kw_only=True)
class DistillSettings(URSASettings):
    distill: DiMOSettings
    optimizer_student: OptimizerSettings
    optimizer_aux: OptimizerSettings
    lr_scheduler: ScheduleSettings
    prompt_dataloader: PromptLoaderSettings
    evaluation: EvaluationSettings

    def __post_init__(self) -> None:
        self.evaluation.check_source(self.distill.prompt_source)

    @property
    def base(self) -> BaseModel:
        dimo = self.distill
        return BaseModel("distill.teacher_ckpt", dimo.teacher_ckpt, dimo.teacher_weights)

    @property
    def evaluates(self) -> bool:
        """Whether training ends with an evaluation."""
        return self.evaluation.has_data or self.evaluation.every > 0
