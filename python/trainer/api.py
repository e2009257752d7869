"""All that a recipe in another package may rely on. docs/architecture.md shows how to write one."""

from trainer.config.schema import Count, DataSource, Fixed, Location, NonNegative, Positive, Whole
from trainer.config.settings import (
    Backend,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.data.streams import training_stream
from trainer.draws import normal_rows
from trainer.engine.engine import Engine
from trainer.engine.learner import LearnerSpec
from trainer.engine.recipe import Recipe, SavedRun
from trainer.engine.validation import Report, ValidationSchedule
from trainer.engine.world import World
from trainer.errors import SettingError, UserError

__all__ = [
    "Backend",
    "Count",
    "DataSource",
    "Engine",
    "Fixed",
    "LearnerSpec",
    "LoaderSettings",
    "Location",
    "NonNegative",
    "OptimizerSettings",
    "Positive",
    "Recipe",
    "Report",
    "SavedRun",
    "ScheduleSettings",
    "SettingError",
    "Settings",
    "UserError",
    "ValidationSchedule",
    "Whole",
    "World",
    "normal_rows",
    "training_stream",
]
