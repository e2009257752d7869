"""Whether a control token that is typed in a text stays text. A run keeps the way it began with."""

from trainer.config import schema
from trainer.config.load import read_mapping
from trainer.config.settings import Settings
from trainer.engine.checkpoint_format import Checkpoint
from trainer.engine.checkpoints import saved_steps
from trainer.engine.run_folder import RunFolder

_KEY = "training.split_special_tokens"


def with_settled_splitting(settings: Settings) -> Settings:
    """The setting stays null only in a run that is older than it, where typed tokens are tokens."""
    if settings.training.split_special_tokens is not None:
        return settings
    folder = RunFolder(settings.experiment.folder)
    return schema.changed(settings, {_KEY: not settings.experiment.resume or _recorded(folder)})


def _recorded(folder: RunFolder) -> bool | None:
    """config.yaml comes first, since a run's stages begin before it has a checkpoint."""
    checkpoints = list(saved_steps(folder.checkpoints).values())
    if not checkpoints:
        folder.refuse_foreign_files()
    if folder.config.is_file():
        return read_mapping(folder.config).get("training", {}).get("split_special_tokens")
    if checkpoints:
        return Checkpoint.open(checkpoints[0]).within("run").values["settings"].get(_KEY)
    return True
