"""What a recipe, model family or scorer in another package may use. docs/architecture.md shows how.

The names that need torch are imported when first used, so that a recipe's declaration is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer.config.load import Request, model_settings
from trainer.config.schema import Count, DataSource, Fixed, Location, NonNegative, Positive, Whole
from trainer.config.settings import (
    AdapterSettings,
    Backend,
    HeldOutSettings,
    InferenceSettings,
    KernelSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError, UserError
from trainer.io.locations import locate_model
from trainer.models.completions import write_completions
from trainer.models.family import Batch, Description, Model, Sample, SampleRequest
from trainer.recipes.declaration import CommandLine, Declaration, Translator

if TYPE_CHECKING:
    from trainer.compute.draws import normal_rows
    from trainer.compute.world import World
    from trainer.data.streams import open_stream, training_stream
    from trainer.engine.engine import Engine
    from trainer.engine.plan import Cluster, Workload, network_size
    from trainer.engine.recipe import Recipe, Stages
    from trainer.engine.validation import Report, ValidationSchedule
    from trainer.io.media import Clip
    from trainer.models.scorer import Scorer
    from trainer.runs.checkpoint_format import Checkpoint, State
    from trainer.runs.saved import SavedRun, Standing

_LATER = {
    "compute.draws": ("normal_rows",),
    "compute.world": ("World",),
    "data.streams": ("open_stream", "training_stream"),
    "engine.engine": ("Engine",),
    "engine.plan": ("Cluster", "Workload", "network_size"),
    "engine.recipe": ("Recipe", "Stages"),
    "engine.validation": ("Report", "ValidationSchedule"),
    "io.media": ("Clip",),
    "models.scorer": ("Scorer",),
    "runs.checkpoint_format": ("Checkpoint", "State"),
    "runs.saved": ("SavedRun", "Standing"),
}

__all__ = [
    "AdapterSettings", "Backend", "Batch", "Checkpoint", "Clip", "Cluster", "CommandLine", "Count",
    "DataSource", "Declaration", "Description", "Engine", "Fixed", "HeldOutSettings",
    "InferenceSettings", "KernelSettings", "LoaderSettings", "Location", "Model", "NonNegative",
    "OptimizerSettings", "Positive", "Recipe", "Report", "Request", "Sample", "SampleRequest",
    "SavedRun", "ScheduleSettings", "Scorer", "SettingError", "Settings", "Stages", "Standing",
    "State", "Translator", "UserError", "ValidationSchedule", "Whole", "Workload", "World",
    "locate_model", "model_settings", "network_size", "normal_rows", "open_stream",
    "training_stream", "write_completions",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(import_module(f"trainer.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
