"""What the command line knows of a recipe before torch is imported."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from trainer.config.load import Request
from trainer.config.settings import Settings

if TYPE_CHECKING:
    from trainer.engine.recipe import Recipe
    from trainer.runs.saved import SavedRun


class Translator(Protocol):
    """Reads another program's settings file. A module with these two functions is one."""

    def certainty(self, request: Request) -> float:
        """Return how sure it is, from 0 to 1, that the file is that program's. The surest wins."""

    def translate(self, request: Request) -> Request: ...


class CommandLine(Protocol):
    """Reads another program's arguments, for training and for `plan`."""

    # A line of `--help`: what stands for the arguments, and what they do.
    usage: ClassVar[tuple[str, str]]
    # If this is above 1 and no launcher has started them, so many ranks are started.
    ranks: int

    def __init__(
        self, arguments: Sequence[str], launched_ranks: int | None, planning: bool
    ) -> None: ...
    @staticmethod
    def recognises(arguments: Sequence[str]) -> bool: ...
    def request(self) -> Request: ...


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A recipe's settings, commands and class. Its package has one, named `RECIPE`."""

    # The `Recipe` subclass, as "module:Class". It is imported once the settings have been checked.
    recipe: str
    settings: type[Settings]
    # Given the settings as first read: other defaults, by dotted key, such as a model's own.
    defaults: Callable[[Any], Mapping[str, Any]] | None = None
    # Given a shipped config's settings: whether an earlier release's began the run to resume.
    predates: Callable[[Any], bool] | None = None
    translator: Translator | None = None
    command_line: type[CommandLine] | None = None
    # For `python -m trainer data NAME`: functions with typer's annotations.
    data_commands: Mapping[str, Callable[..., None]] = field(default_factory=dict)
    # Those of them whose work ranks can share, and which thus take `--gpus N`.
    parallel_commands: Sequence[str] = ()
    # By a path that its configs name, the `data` command that makes it.
    made_by: Mapping[str, str] = field(default_factory=dict)
    # Files for `configs` to list and `config=NAME` to find, each with a summary.
    configs: Mapping[Path, str] = field(default_factory=dict)
    # The config to train when none is named.
    demo: str | None = None
    # Called with a finished run.
    report: Callable[["SavedRun[Any]"], None] | None = None
    # For the `report` command, as "module:function". The first takes a `RunFolder`, its settings
    # and a `GalleryRequest`, and yields galleries. The second takes any other folder and the
    # request, and returns a gallery if the folder holds this recipe's data.
    galleries: str | None = None
    data_gallery: str | None = None

    def load(self) -> type["Recipe[Any]"]:
        recipe: type[Recipe[Any]] = pkgutil.resolve_name(self.recipe)
        return recipe
