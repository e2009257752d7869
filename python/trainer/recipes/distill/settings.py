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
)
from trainer.config.settings import (
    AdapterSettings,
    HeldOutSettings,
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
    """A folder or Hugging Face id. It may move during a run, but not change."""
    teacher_weights: Location | None = None
    """Replaces its transformer's weights: a file, or a folder that URSA's trainer saved."""
    prompt_source: DataSource
    """A file, folder, glob, URL, list or prepared shards; or a mixture, `{a.csv: 3, b.txt: 1}`."""
    num_frames: Fixed[Count] = 49
    """Of each video; 1 for pictures."""
    height: Fixed[Count] = 320
    """In pixels."""
    width: Fixed[Count] = 512
    """In pixels."""
    max_prompt_length: Fixed[Count] = 320
    """Prompts are cut to this, and padded on the left. The model attends to the padding."""
    negative_prompt: Fixed[str] = ""
    """The unconditional branch's prompt."""
    motion_score: Fixed[NonNegative | None] = None
    """9 puts `motion=9.0, ` before each prompt."""
    motion_column: Fixed[Text | None] = None
    """A column of each training prompt's own score. `motion_score` fills its gaps, and is what
    evaluation and sampling use."""
    batch_size_per_gpu: Count = 1
    """Prompts per micro-batch."""

    student_steps: Fixed[Annotated[int, Rule(lambda value: value in (1, 2, 4), "1, 2 or 4")]] = 1
    """Or 2, or 4."""
    student_mode: Fixed[Literal["guided", "baked"]] = "guided"
    """Or `baked`, as a target's student always is."""
    student_temperature: Fixed[Positive] = 1.0
    """The student is sampled at this, and its saved weights have it in their head."""
    teacher_steps: Count | None = None
    """For the pool and evaluation. Null is the teacher's own, else 50 for video and 25 for
    images."""

    target_samples: Fixed[Whole] = 0
    """The pool's size; 0 distils the guided teacher directly."""
    target_steps: Fixed[Count] = 1000
    """The updates that fit the target to the pool."""
    target_lr: Fixed[Positive] = 1e-5
    """Their peak rate."""
    pairing_steps: Fixed[Whole] = 0
    """How many of the run's first updates are pairing."""
    pairing_lr: Positive = 1e-5
    """Their peak rate."""
    pairing_pull: NonNegative = 0.0
    """How strongly each noise is also pulled toward the sample that it explains best."""
    reuse: Location | None = None
    """Another run's folder, to take a pool and target from."""
    image_to_video: Fixed[bool] = False
    """The student continues a given first frame. It is trained on those of the pool."""

    lambda_pg: NonNegative = 1.0
    """The bridge's weight."""
    use_surrogate_grad: bool = False
    """Also inject the gradient of the reverse KL."""
    lambda_surr: NonNegative = 1.0
    """Its weight."""
    lambda_kd: NonNegative = 1.0
    """The guided KL term's weight."""
    lambda_kd_uncond: NonNegative = 0.3
    """The unconditional KL term's weight. Both at 0 is pure DiMO."""
    lambda_ent: float = 0.0
    """Must be 0."""
    kd_min_t: Fraction = 0.25
    """The KL terms apply from this t on. Nearer to noise they pull toward blurry marginals."""
    tau: Positive = 1.0
    """Temperature for drawing the student's sample."""
    tau_kd: Positive = 1.0
    """Temperature of the bridge and the KL terms."""

    enable_teacher_cfg: Fixed[bool] = True
    """False makes every scale 1 and drops the unconditional term."""
    teacher_cfg_scale: Fixed[Guidance] = 7.0
    """The guidance scale."""
    teacher_cfg_prob: Fraction = 1.0
    """The chance that a sample's teacher is guided."""
    teacher_cfg_warmup_steps: Whole = 0
    """The steps over which that chance rises from 0."""
    teacher_cfg_trunc: Annotated[Fraction, Rule(lambda value: value > 0, "above 0")] = 0.9
    """From this t on, the teacher is unguided."""

    fake_rounds: Count = 2
    """Aux updates per student update."""
    t_curriculum_steps: Whole = 0
    """Draws of t favour clean inputs at first, and are uniform from this step."""
    p_init_mix_ratio: Fraction = 0.0
    """The chance that a sample starts from the previous one."""
    p_mix_corrupt_frac: Fraction = 0.2
    """The share of its codes then replaced by noise."""
    collapse_warn_frac: Fraction = 0.2
    """Warn when `code_entropy` falls below this share of its first value."""
    aux_noise_std: Fixed[NonNegative] = 0.0
    """Gaussian noise added once to the aux's weights."""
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
    """Above 0, this turns on the same shuffle."""

    @property
    def shuffles(self) -> bool:
        return self.shuffle_files or self.shuffle_buffer > 0


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    every: Whole = 0
    """Steps between evaluations; 0 is none before the end."""
    data: DataSource | None = None  # type: ignore[assignment]  # It may be a mixture too.
    """Prompts in place of held-out ones. If the pool has one, `eval` records `held_out: false`."""
    max_prompts: Count = 32
    """The most prompts to use."""
    samples_per_prompt: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 2
    """At least 2, for the variance."""
    teacher_steps: Count | None = None
    """Null is `distill.teacher_steps`."""
    batch_size: Count = 1
    """Samples that a GPU draws at once."""
    image_model: Location | None = None
    """A folder or Hugging Face id, such as `facebook/dinov2-small`, that also scores the decoded
    frames. Only `eval` and the end of a run use it."""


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
