"""The settings that URSA's recipes share, and the defaults that a model's record gives them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer.config import schema
from trainer.config.load import read_request
from trainer.config.schema import Count, DataSource, Fixed, Fraction, Location, NonNegative
from trainer.config.settings import (
    AdapterSettings,
    LoaderSettings,
    OptimizerSettings,
    PeriodicEvaluationSettings,
    PromptLength,
    ScheduleSettings,
    Settings,
)
from trainer.errors import UserError
from trainer.io.locations import locate_model
from trainer.models.ursa.settings import SAMPLING_FILE, SamplingRecord
from trainer.recipes import load_settings
from trainer.runs.folder import RunFolder, saved_steps


class BaseModel(NamedTuple):
    """The model that a run starts from."""

    # The key that names it, under which checkpoints store its fingerprints.
    setting: str
    name: str
    weights: str | None
    from_scratch: bool = False


@dataclass(frozen=True, kw_only=True)
class URSASettings(Settings, ABC):
    @property
    @abstractmethod
    def base(self) -> BaseModel: ...

    def defaults_from_model(
        self, of_record: Callable[[SamplingRecord], dict[str, Any]], is_begun: bool = False
    ) -> dict[str, Any]:
        """Return the defaults that the model's `sampling.json` gives its group, by dotted key.

        A run that has begun keeps the values that it began with.
        """
        if self.base.from_scratch or not (record := _stored_record(self.base)):
            return {}
        group, folder = self.base.setting.partition(".")[0], RunFolder(self.experiment.folder)
        defaults = {f"{group}.{name}": value for name, value in of_record(record).items()}
        is_begun = is_begun or bool(saved_steps(folder.checkpoints))
        if not (self.experiment.resume and is_begun and folder.config.is_file()):
            return defaults
        earlier = schema.flatten(load_settings(read_request(folder.config), is_saved=True))
        return {key: earlier[key] for key in defaults}


@dataclass(frozen=True, kw_only=True)
class _Sources:
    model: Location
    """The folder or Hugging Face id of the model to start from."""
    weights: Location | None = None
    """Weights to use in place of its transformer's: a file, or a folder that URSA's trainer
    saved."""
    data: DataSource


@dataclass(frozen=True, kw_only=True)
class TuningSettings(AdapterSettings, _Sources):
    """What the groups `denoise` and `preference` have in common."""

    batch_size_per_gpu: Count = 1
    """Rows per micro-batch."""
    max_prompt_length: Fixed[PromptLength] = 320
    """Captions are cut to this many tokens, and padded on the left. The model's `sampling.json`
    replaces this default."""
    motion_score: Fixed[NonNegative | None] = None
    """How much movement to ask for: 9 puts `motion=9.0, ` before each caption that has no score of
    its own. The model's `sampling.json` replaces this default."""
    prompt_dropout: Fraction = 0.1
    """The share of prompts that are emptied, to train the unconditional prediction for guidance."""
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""

    @property
    def reference_passes(self) -> int:
        """How often the loss runs the frozen starting model on each clip."""
        return 0


@dataclass(frozen=True, kw_only=True)
class TuningRunSettings(URSASettings):
    """The settings of a `denoise` or `preference` run."""

    evaluation: PeriodicEvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: LoaderSettings

    def __post_init__(self) -> None:
        self.evaluation.check_source(self.tuning.data)

    @property
    @abstractmethod
    def tuning(self) -> TuningSettings: ...

    @property
    def base(self) -> BaseModel:
        return BaseModel(f"{self.recipe}.model", self.tuning.model, self.tuning.weights)

    @property
    def is_baked(self) -> bool:
        """Whether the result has guidance in its weights."""
        return False

    def prompt_defaults(self) -> dict[str, Any]:
        """Return the defaults that make training write prompts as the model is sampled."""
        names = ("max_prompt_length", "motion_score")
        return self.defaults_from_model(lambda record: {n: getattr(record, n) for n in names})


def _stored_record(base: BaseModel) -> SamplingRecord | None:
    """Read a model's record without downloading its weights. The run reports a missing model."""
    path = None
    with suppress(UserError):
        if base.weights:
            import torch

            from trainer.models.ursa.checkpoint import URSACheckpoint

            small = locate_model(base.name, ["*.json", "tokenizer/*", "scheduler/*"])
            path = URSACheckpoint(small, torch.device("cpu"), weights=base.weights).sampling_file
        else:
            path = locate_model(base.name, [SAMPLING_FILE]) / SAMPLING_FILE
    return SamplingRecord.read(path) if path and path.exists() else None
