"""Work that comes before a run's first step, such as making its data or its teacher."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.config.settings import Settings
from trainer.engine.run_folder import RunFolder
from trainer.engine.world import World


class Stopped(Exception):
    """Raised on every rank at once, when a stage has kept what it can and the run is to stop."""


@dataclass(frozen=True, kw_only=True)
class Stages:
    """What the engine lends a recipe for that work."""

    world: World
    folder: RunFolder
    # Whether the run itself has a checkpoint, so that all of its stages were once finished.
    is_resumed: bool
    # Whether this start continues an earlier one, even from within a stage.
    is_begun: bool
    # Records the settings and sets an earlier run aside, unless this one is resumed. The leader
    # calls it after a stage's last refusal and before its first write.
    prepare_folder: Callable[[], None]
    # Raises `Stopped` after a signal or at the time limit. All ranks must call it together.
    stop_if_asked: Callable[[], None]
    # Trains or resumes another run on the same ranks, given its recipe and settings, and perhaps
    # the `WorkLeft` of this one.
    train: Callable[..., object]
    # Trains a miniature of this run and throws it away, given its settings and the bytes of disk
    # that the real run needs.
    rehearse: Callable[[Settings, int], None]
