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
from trainer.errors import SettingError, UserError
from trainer.models.family import SampleRequest
from trainer.recipes.declaration import CommandLine, Declaration, Translator

if TYPE_CHECKING:
    from trainer.compute.draws import normal_rows
    from trainer.compute.world import World
    from trainer.data.streams import open_stream, training_stream
    from trainer.engine.engine import Engine
    from trainer.engine.learner import LearnerSpec
    from trainer.engine.plan import Cluster, Workload, network_size
    from trainer.engine.recipe import Recipe, SavedRun, Stages, StandaloneModel
    from trainer.engine.validation import Report, Standing, ValidationSchedule
    from trainer.models.completions import write_completions
    from trainer.runs.checkpoint_format import Checkpoint, State

_LATER = {
    "data.streams": ("open_stream", "training_stream"),
    "compute.draws": ("normal_rows",),
    "runs.checkpoint_format": ("Checkpoint", "State"),
    "engine.engine": ("Engine",),
    "engine.learner": ("LearnerSpec",),
    "engine.plan": ("Cluster", "Workload", "network_size"),
    "engine.recipe": ("Recipe", "SavedRun", "Stages", "StandaloneModel"),
    "engine.validation": ("Report", "Standing", "ValidationSchedule"),
    "compute.world": ("World",),
    "models.completions": ("write_completions",),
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
