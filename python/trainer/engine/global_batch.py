"""Keeping a run's global batch when it continues on another number of ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainer.config import schema
from trainer.config.settings import Settings
from trainer.engine.checkpoints import newest_record
from trainer.engine.run_folder import RunFolder
from trainer.errors import UserError
from trainer.io.files import read_json, write_json
from trainer.terminal import log

_FORMAT_VERSION = 1
_ROUNDS = "training.gradient_accumulation_steps"


@dataclasses.dataclass(frozen=True)
class GlobalBatch:
    """The batch as the user last gave it: its settings, and the ranks that they were meant for."""

    ranks: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, settings: Settings, ranks: int) -> "GlobalBatch":
        """Return the run's earlier one, unless the run starts afresh or the user has changed it."""
        now = cls(ranks, _batch_settings(schema.flatten(settings)))
        earlier = cls._stored(settings) if settings.experiment.resume else None
        return earlier if earlier and earlier.settings == now.settings else now

    @classmethod
    def _stored(cls, settings: Settings) -> "GlobalBatch | None":
        folder = RunFolder(settings.experiment.folder)
        if folder.global_batch.exists():
            content = read_json(folder.global_batch)
            if content.get("format_version") != _FORMAT_VERSION:
                raise UserError(
                    f"{folder.global_batch} is from a newer release. Upgrade tokenstream-trainer."
                )
            return cls(content["ranks"], content["settings"])
        if record := newest_record(folder.checkpoints):
            then = schema.recorded(type(settings), record["settings"])
            return cls(record["world_size"], _batch_settings(then))
        return None

    def kept(self, settings: Settings, ranks: int) -> Settings:
        """Return settings whose accumulation gives this batch on `ranks`, if any does."""
        if ranks == self.ranks:
            return settings
        rounds, remainder = divmod(self.ranks * self.settings[_ROUNDS], ranks)
        change = f"The run's batch was set for {self.ranks} ranks, and it now has {ranks}."
        if remainder:
            log.warning(
                f"{change} No accumulation makes up for that, so the global batch is "
                f"{ranks / self.ranks:.3g} times what it was."
            )
            return settings
        log.info(f"{change} {_ROUNDS}={rounds} keeps the global batch.")
        return schema.changed(settings, {_ROUNDS: rounds})

    def write(self, folder: RunFolder) -> None:
        write_json(folder.global_batch, {"format_version": _FORMAT_VERSION, **vars(self)})


def _batch_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Each recipe names its own batch size, but always with that word."""
    return {
        key: value
        for key, value in values.items()
        if key == _ROUNDS or ("batch" in key.rpartition(".")[2] and "evaluation." not in key)
    }
