"""All that a recipe in another package may rely on. docs/architecture.md shows how to write one.

The names that need torch are imported when first used, so that a recipe's declaration is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.config.load import Request
from trainer.config.schema import Count, DataSource, Fixed, Location, NonNegative, Positive, Whole
from trainer.config.settings import (
    AdapterSettings,
    Backend,
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.declaration import CommandLine, Declaration, Translator
from trainer.errors import SettingError, UserError
from trainer.sampling_request import SampleRequest

if TYPE_CHECKING:
    from trainer.data.streams import open_stream, training_stream
    from trainer.draws import normal_rows
    from trainer.engine.checkpoint_format import Checkpoint, State
    from trainer.engine.engine import Engine
    from trainer.engine.learner import LearnerSpec
    from trainer.engine.plan import Cluster, Workload, network_size
    from trainer.engine.recipe import Recipe, SavedRun, StandaloneModel
    from trainer.engine.stages import Stages
    from trainer.engine.validation import Report, Standing, ValidationSchedule
    from trainer.engine.world import World
    from trainer.io.completions import write_completions

_LATER = {
    "data.streams": ("open_stream", "training_stream"),
    "draws": ("normal_rows",),
    "engine.checkpoint_format": ("Checkpoint", "State"),
    "engine.engine": ("Engine",),
    "engine.learner": ("LearnerSpec",),
    "engine.plan": ("Cluster", "Workload", "network_size"),
    "engine.recipe": ("Recipe", "SavedRun", "StandaloneModel"),
    "engine.stages": ("Stages",),
    "engine.validation": ("Report", "Standing", "ValidationSchedule"),
    "engine.world": ("World",),
    "io.completions": ("write_completions",),
}

__all__ = [
    "AdapterSettings", "Backend", "Checkpoint", "Cluster", "CommandLine", "Count", "DataSource",
    "Declaration", "Engine", "Fixed", "HeldOutSettings", "LearnerSpec", "LoaderSettings",
    "Location", "NonNegative", "OptimizerSettings", "Positive", "Recipe", "Report", "Request",
    "SampleRequest", "SavedRun", "ScheduleSettings", "SettingError", "Settings", "Stages",
    "StandaloneModel", "Standing", "State", "Translator", "UserError", "ValidationSchedule",
    "Whole", "Workload", "World", "network_size", "normal_rows", "open_stream", "training_stream",
    "write_completions",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(import_module(f"trainer.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
