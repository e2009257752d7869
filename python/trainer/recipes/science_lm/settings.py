"""The science_lm recipe's settings. Vortex's file shares `LossWeights` and `Stage`."""

from dataclasses import astuple, dataclass, field
from itertools import pairwise
from math import isclose
from typing import Annotated

from trainer.config.schema import Count, Files, Fixed, Fraction, NonNegative, Rule, Text, Whole
from trainer.config.settings import (
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleParameters,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError
from trainer.models.causal_lm.settings import ModelSettings, SamplerSettings

# One corpus, or several sources by name.
Corpus = Files | dict[Text, Files]
_DOMAINS = "physics mathematics chemistry biology medicine earth_science astronomy computer_science"


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    lm_loss: NonNegative = 1.0
    """The weight of next-token prediction."""
    equation_loss: NonNegative = 0.3
    """The weight of next-token prediction within equations."""
    domain_loss: Fixed[NonNegative] = 0.1
    """The weight of the domain head's loss. At 0, that head is frozen and in no checkpoint."""
    citation_loss: Fixed[NonNegative] = 0.1
    """The weight of the citation head's loss. At 0, that head is frozen and in no checkpoint."""
    numerical_loss: NonNegative = 0.2
    """The weight of the expected distance to a target digit."""

    def __post_init__(self) -> None:
        if not any(astuple(self)):
            raise SettingError("lm_loss", "and all the other weights are 0: nothing would train.")


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: Text
    # Fractions of the run.
    start: Fraction
    end: Fraction
    # Shares of the documents drawn, by source. Null takes those that go with the name.
    mixture: dict[Text, NonNegative] | None = None

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise SettingError("end", f"must be after start, which is {self.start:g}.")
        if self.mixture and not any(self.mixture.values()):
            raise SettingError("mixture", "needs a share above 0.")


def plain_name(domain: str) -> str:
    """Normalise a domain's name, so that "Earth Science" equals "earth_science"."""
    return "_".join(domain.casefold().replace("-", " ").split())


def usual_stages() -> list[Stage]:
    names, edges = ("foundation", "domain", "reasoning", "integration"), (0.0, 0.2, 0.5, 0.8, 1.0)
    ranges = zip(names, pairwise(edges), strict=True)
    return [Stage(name=name, start=start, end=end) for name, (start, end) in ranges]


def check_stages(stages: list[Stage]) -> None:
    """Refuse stages with a gap or an overlap: every step must belong to exactly one."""
    ordered = sorted(stages, key=lambda stage: stage.start)
    ends = [("the start of the run", 0.0), *((stage.name, stage.end) for stage in ordered)]
    starts = [*((stage.name, stage.start) for stage in ordered), ("the end of the run", 1.0)]
    for (before, end), (after, start) in zip(ends, starts, strict=True):
        if not isclose(end, start, abs_tol=1e-9):
            fault = "a gap" if end < start else "an overlap"
            low, high = sorted((end, start))
            raise SettingError(
                "curriculum_stages",
                f"has {fault} from {low:g} to {high:g}, between {before} and {after}.",
            )


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings:
    train_files: Corpus
    """Files or URLs, or several sources of them by name."""
    sequence_length: Annotated[int, Rule(lambda value: value >= 2, "at least 2")] | None = None
    """Tokens per sequence. Null is 2,048, or the model's limit if that is less."""
    batch_size_per_gpu: Count = 8
    """Sequences per micro-batch."""
    global_batch_size: Count | None = None
    """Only compared with a step's sequences and tokens; a warning says if it is neither."""
    domains: Fixed[list[Text]] = field(default_factory=_DOMAINS.split)
    """The domain head's classes."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""

    def __post_init__(self) -> None:
        if len(set(map(plain_name, self.domains))) < len(self.domains):
            raise SettingError("domains", "has a name twice.")


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    data: Corpus | None = None  # type: ignore[assignment]
    """Files to evaluate on, or several sources of them by name."""
    holdout: Fixed[Whole | None] = None  # type: ignore[assignment]
    """Documents of each source to set aside. Null is 1 in 20, at most 256, or none if there is
    `evaluation.data`."""
    every: Whole = 1000
    """Steps between evaluations; 0 is none before the end."""


@dataclass(frozen=True, kw_only=True)
class _ScheduleParameters(ScheduleParameters):
    final_ratio: Fraction = 0.1


@dataclass(frozen=True, kw_only=True)
class _ScheduleSettings(ScheduleSettings):
    params: _ScheduleParameters


@dataclass(frozen=True, kw_only=True)
class DocumentLoaderSettings(LoaderSettings):
    caption_field: Text = "text"
    prefetch_steps: Whole = 2
    """Steps whose batches are prepared in advance."""
    pin_memory: bool = True
    """On CUDA, prepare batches in pinned memory."""


@dataclass(frozen=True, kw_only=True)
class ScienceSettings(Settings):
    science_lm: ObjectiveSettings
    model: ModelSettings
    curriculum_stages: list[Stage] = field(default_factory=usual_stages)
    """Each has a `name`, a `start` and `end` as shares of the run, and perhaps a `mixture`."""
    loss_weights: LossWeights
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: _ScheduleSettings
    dataloader: DocumentLoaderSettings
    sampler: SamplerSettings

    def __post_init__(self) -> None:
        check_stages(self.curriculum_stages)
        if self.training.device == "mps":
            if self.model.quantization:
                raise SettingError("model.quantization", "is not supported on the mps device.")
            if self.training.mixed_precision not in ("no", "fp32"):
                raise SettingError("training.mixed_precision", "must be no on the mps device.")
            if self.training.loss_backend == "triton":
                raise SettingError("training.loss_backend", "must be torch on the mps device.")
