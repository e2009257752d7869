"""How URSA's teachers and students are sampled and scored, apart from the code that needs torch."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from trainer.config.schema import (
    Count,
    Decay,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Positive,
    Rule,
    Whole,
    up_to,
)
from trainer.config.settings import PromptLength, SamplerSteps
from trainer.errors import SettingError
from trainer.io.files import read_json, write_json
from trainer.io.limits import MAX_FRAMES, MAX_SAMPLES, MAX_SIDE
from trainer.models.config_file import build_config
from trainer.runs import migrations

SAMPLING_FILE = "sampling.json"
# The fields that a record and the settings have under the same name.
SIZE_AND_PROMPT = (
    *("num_frames", "height", "width"),
    *("max_prompt_length", "negative_prompt", "motion_score"),
)

Guidance = Annotated[float, Rule(lambda value: value >= 1, "at least 1")]
Side = Annotated[int, up_to(MAX_SIDE)]


@dataclass(frozen=True, kw_only=True)
class SamplingRecord:
    """How a set of weights is meant to be sampled. It is kept beside them, in `sampling.json`."""

    guidance_scale: Positive = 7.0
    guidance_trunc: NonNegative = 0.9
    num_inference_steps: Count
    negative_prompt: str = ""
    motion_score: NonNegative | None = None
    num_frames: Count
    height: Count
    width: Count
    max_prompt_length: Count = 320
    # Null for a teacher. A baked student has the guidance in its weights already.
    student_mode: Literal["guided", "baked"] | None = None
    # Those of a student with several steps, which corrupts its prediction afresh between them.
    times: list[Decay] | None = None
    # How many first latent frames a student was trained to be given: 1 for image-to-video.
    given_frames: Whole = 0

    def __post_init__(self) -> None:
        times, steps = self.times, self.num_inference_steps
        if times and (len(times) != steps or times[0] or times != sorted(set(times))):
            raise SettingError(
                "times", f"must rise from 0, with one for each of the {steps} steps."
            )

    @property
    def is_distilled(self) -> bool:
        return bool(self.times or (self.student_mode and self.num_inference_steps == 1))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], origin: Path) -> Self:
        """Check a record of any format. One that was written by hand needs no version."""
        content = migrations.SAMPLING.load({"format_version": 1, **stored}, origin)
        return build_config(cls, content, origin)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_stored(read_json(path), path)

    def as_stored(self) -> dict[str, Any]:
        return migrations.SAMPLING.dump(asdict(self))

    def write(self, folder: Path) -> None:
        write_json(folder / SAMPLING_FILE, self.as_stored())

    def passes(self, times: Callable[[int], list[float]]) -> int:
        """Count the network's passes for one sample. A guided prediction takes two."""
        steps = self.num_inference_steps
        # The first of a teacher's several steps predicts nothing.
        predicting = self.times or times(steps)[steps > 1 :]
        return sum(1 + (self.guidance_scale > 1 and t < self.guidance_trunc) for t in predicting)

    def as_settings(self) -> dict[str, Any]:
        """Return the `SamplingSettings` that sample like this record, apart from the steps."""
        values = {name: getattr(self, name) for name in SIZE_AND_PROMPT}
        if self.guidance_scale <= 1 or not self.guidance_trunc:
            return values | {"teacher_cfg_scale": 1.0}
        return values | {
            "teacher_cfg_scale": self.guidance_scale,
            "teacher_cfg_trunc": min(1.0, self.guidance_trunc),
        }


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    """The part of the `distill` group that says how a teacher and its student are sampled."""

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
    teacher_steps: SamplerSteps | None = None
    """The teacher's sampling steps, for evaluation, and for a pool without `pool_steps`. Null is
    those of its `sampling.json`, or else 50 for video and 25 for images."""
    teacher_cfg_scale: Fixed[Guidance] = 7.0
    """The teacher's guidance scale."""
    teacher_cfg_trunc: Annotated[Fraction, Rule(lambda value: value > 0, "above 0")] = 0.9
    """From this time on, near to clean data, the teacher is not guided."""
    student_steps: Fixed[Annotated[int, Rule(lambda value: value in (1, 2, 4), "1, 2 or 4")]] = 1
    """The student's sampling steps: 1, 2 or 4."""
    student_mode: Fixed[Literal["guided", "baked"]] = "guided"
    """A `guided` student is sampled with guidance. A `baked` one has it in its weights, as the
    student of a target always does."""

    @property
    def teacher_scale(self) -> float:
        return self.teacher_cfg_scale

    @property
    def is_baked(self) -> bool:
        return self.student_mode == "baked"

    @property
    def student_scale(self) -> float:
        """The guidance scale that the student trains and samples at."""
        return 1.0 if self.is_baked else self.teacher_scale

    def teacher_record(self, usual_steps: int) -> SamplingRecord:
        return SamplingRecord(
            guidance_scale=self.teacher_scale,
            guidance_trunc=self.teacher_cfg_trunc,
            num_inference_steps=self.teacher_steps or usual_steps,
            **{name: getattr(self, name) for name in SIZE_AND_PROMPT},
        )

    def student_record(self, times: Callable[[int], list[float]]) -> SamplingRecord:
        """Return the student's record. `times` gives those of a sampler with so many steps."""
        steps = self.student_steps
        return replace(
            self.teacher_record(steps),
            num_inference_steps=steps,
            guidance_scale=self.student_scale,
            student_mode="baked" if self.is_baked and self.teacher_scale > 1 else "guided",
            times=times(steps) if steps > 1 else None,
        )


@dataclass(frozen=True, kw_only=True)
class _Teacher:
    teacher_ckpt: Location
    """The teacher's folder or Hugging Face id. It may move during a run, but not change."""
    teacher_weights: Location | None = None
    """Weights to use in place of its transformer's: a file, or a folder that URSA's trainer
    saved."""


@dataclass(frozen=True, kw_only=True)
class TeacherSettings(SamplingSettings, _Teacher):
    """The same, after the teacher's place."""


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    """The part of the `evaluation` group that says how a student is compared with its teacher."""

    max_prompts: Count = 32
    """The largest number of prompts to evaluate on."""
    samples_per_prompt: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] = 2
    """Samples to draw per prompt. The variance needs at least 2."""
    teacher_steps: SamplerSteps | None = None
    """The teacher's sampling steps in evaluation. Null is `distill.teacher_steps`."""
    batch_size: Count = 1
    """Samples that a GPU draws at once."""
    image_model: Location | None = None
    """A folder, Hugging Face id or installed scorer that also scores the decoded frames. An
    image-text model, such as `google/siglip-base-patch16-224`, adds prompt match. Only `eval` and
    the end of a run use it."""

    def __post_init__(self) -> None:
        if self.max_prompts * self.samples_per_prompt > MAX_SAMPLES:
            raise SettingError(
                "samples_per_prompt", f"times max_prompts must be at most {MAX_SAMPLES:,}."
            )
