"""Distillation's settings."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Rule,
    Text,
    Whole,
    up_to,
)
from trainer.config.settings import (
    AdapterSettings,
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    PromptLength,
    SamplerSteps,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.io.limits import MAX_FRAMES, MAX_SAMPLES, MAX_SIDE

Guidance = Annotated[float, Rule(lambda value: value >= 1, "at least 1")]
Side = Annotated[int, up_to(MAX_SIDE)]
# Of the steps of the fit, and of pairing.
WARMUP_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class DiMOSettings(AdapterSettings):
    teacher_ckpt: Location
    """The teacher's folder or Hugging Face id. It may move during a run, but not change."""
    teacher_weights: Location | None = None
    """Weights to use in place of its transformer's: a file, or a folder that URSA's trainer
    saved."""
    prompt_source: DataSource
    """The prompts: a file, folder, glob, URL, list or prepared shards; or a weighted mixture, such
    as `{a.csv: 3, b.txt: 1}`."""
    num_frames: Fixed[Annotated[int, up_to(MAX_FRAMES)]] = 49
    """Frames per video; 1 for pictures."""
    height: Fixed[Side] = 320
    """A frame's height in pixels."""
    width: Fixed[Side] = 512
    """A frame's width in pixels."""
    max_prompt_length: Fixed[PromptLength] = 320
    """Prompts are cut to this many tokens, and padded on the left. The model attends to the
    padding."""
    negative_prompt: Fixed[str] = ""
    """The prompt that guidance steers away from."""
    motion_score: Fixed[NonNegative | None] = None
    """How much movement to ask for: 9 puts `motion=9.0, ` before each prompt."""
    motion_column: Fixed[Text | None] = None
    """The column with each training prompt's own motion score. `motion_score` is used where it is
    empty, and for evaluation and sampling."""
    batch_size_per_gpu: Count = 1
    """Prompts per micro-batch."""

    student_steps: Fixed[Annotated[int, Rule(lambda value: value in (1, 2, 4), "1, 2 or 4")]] = 1
    """The student's sampling steps: 1, 2 or 4."""
    student_mode: Fixed[Literal["guided", "baked"]] = "guided"
    """A `guided` student is sampled with guidance. A `baked` one has it in its weights, as the
    student of a target always does."""
    student_temperature: Fixed[Positive] = 1.0
    """The temperature to sample the student at. It is folded into the saved weights."""
    teacher_steps: SamplerSteps | None = None
    """The teacher's sampling steps, for the pool and evaluation. Null is those of its
    `sampling.json`, or else 50 for video and 25 for images."""

    target_samples: Fixed[Annotated[int, up_to(MAX_SAMPLES, least=0)]] = 0
    """The size of the pool: teacher samples on which a copy of it, the target, is fine-tuned and
    then distilled. 0 distils the teacher directly."""
    target_steps: Fixed[Count] = 1000
    """The number of updates that fit the target to the pool."""
    target_lr: Fixed[Positive] = 1e-5
    """The peak learning rate of those updates."""
    pairing_steps: Fixed[Whole] = 0
    """How many of the student's first updates are pairing, which teaches it to map noises to
    samples of the pool."""
    pairing_lr: Positive = 1e-5
    """The peak learning rate of pairing."""
    pairing_pull: NonNegative = 0.0
    """In pairing, how strongly each noise is also trained towards its likeliest sample."""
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
    teacher_cfg_scale: Fixed[Guidance] = 7.0
    """The teacher's guidance scale."""
    teacher_cfg_prob: Fraction = 1.0
    """The chance that the teacher is guided for a given sample. It applies only without a
    target."""
    teacher_cfg_warmup_steps: Whole = 0
    """The steps over which that chance rises from 0."""
    teacher_cfg_trunc: Annotated[Fraction, Rule(lambda value: value > 0, "above 0")] = 0.9
    """From this time on, near to clean data, the teacher is not guided."""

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
        """As the updates see them: a target has the guidance in it, and needs no KL terms."""
        if not self.target_samples:
            return self
        return replace(self, enable_teacher_cfg=False, student_mode="baked", lambda_kd=0.0)

    @property
    def pool_motion_score(self) -> float | None:
        """For the pool's captions, which begin with their own if a column gives it."""
        return None if self.motion_column else self.motion_score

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
    """Shuffle all the prompts, globally."""
    shuffle_buffer: Whole = 0
    """Above 0, this turns on the same global shuffle. Its size has no effect."""

    @property
    def shuffles(self) -> bool:
        return self.shuffle_files or self.shuffle_buffer > 0


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""
    data: DataSource | None = None  # type: ignore[assignment]  # It may be a mixture too.
    """Prompts to evaluate on, in place of held-out ones. If one is also in the pool, `eval` records
    `held_out: false`."""
    max_prompts: Count = 32
    """The largest number of prompts to evaluate on."""
    samples_per_prompt: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 2
    """Samples to draw per prompt. The variance needs at least 2."""
    teacher_steps: SamplerSteps | None = None
    """The teacher's sampling steps in evaluation. Null is `distill.teacher_steps`."""
    batch_size: Count = 1
    """Samples that a GPU draws at once."""
    image_model: Location | None = None
    """A folder or Hugging Face id, such as `facebook/dinov2-small`, that also scores the decoded
    frames. Only `eval` and the end of a run use it."""

    def __post_init__(self) -> None:
        if self.max_prompts * self.samples_per_prompt > MAX_SAMPLES:
            raise SettingError(
                "samples_per_prompt", f"times max_prompts must be at most {MAX_SAMPLES:,}."
            )


@dataclass(frozen=True, kw_only=True)
class DistillSettings(Settings):
    former_keys: ClassVar[Mapping[str, str]] = {
        "evaluation.prompts": "evaluation.data",
        "prompt_dataloader.holdout": "evaluation.holdout",
    }

    distill: DiMOSettings
    optimizer_student: OptimizerSettings
    optimizer_aux: OptimizerSettings
    lr_scheduler: ScheduleSettings
    prompt_dataloader: PromptLoaderSettings
    evaluation: EvaluationSettings

    @property
    def has_unseen_prompts(self) -> bool:
        return self.evaluation.has_data

    @property
    def evaluates(self) -> bool:
        """Whether training ends with an evaluation."""
        return self.has_unseen_prompts or self.evaluation.every > 0
