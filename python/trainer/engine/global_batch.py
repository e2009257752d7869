"""Keeping a run's global batch when it continues on another number of ranks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from trainer.config import schema
from trainer.config.settings import Settings
from trainer.io.terminal import log
from trainer.runs import migrations
from trainer.runs.checkpoints import newest_record
from trainer.runs.folder import RunFolder

_ROUNDS = "training.gradient_accumulation_steps"


@dataclasses.dataclass(frozen=True)
class GlobalBatch:
    # The batch sizes and the accumulation, as the user gave them.
    asked: dict[str, Any]
    # The ranks, and the rounds of accumulation that they really run.
    ranks: int
    rounds: int

    @classmethod
    def of(cls, settings: Settings, ranks: int) -> "GlobalBatch":
        """Return the run's earlier batch on these ranks, unless the user asks for another."""
        asked = _batch_settings(schema.flatten(settings))
        may_keep = settings.experiment.resume and not settings.states_global_batch
        earlier = cls._stored(settings) if may_keep else None
        if earlier and earlier.asked == asked:
            return earlier._on(ranks)
        return cls(asked, ranks, asked[_ROUNDS])

    def applied_to(self, settings: Settings) -> Settings:
        return schema.changed(settings, {_ROUNDS: self.rounds})

    def write(self, folder: RunFolder) -> None:
        migrations.GLOBAL_BATCH.write(folder.global_batch, vars(self))

    @classmethod
    def _stored(cls, settings: Settings) -> "GlobalBatch | None":
        folder = RunFolder(settings.experiment.folder)
        if folder.global_batch.exists():
            return cls(**migrations.GLOBAL_BATCH.read(folder.global_batch))
        if record := newest_record(folder.checkpoints):
            then = schema.flat_defaults(type(settings)) | record["settings"]
            return cls(_batch_settings(then), record["world_size"], then[_ROUNDS])
        return None

    def _on(self, ranks: int) -> "GlobalBatch":
        wanted = self.ranks * self.rounds
        rounds = max(1, round(wanted / ranks))
        change = f"The run had {self.ranks} rank(s) and now has {ranks}."
        if ranks * rounds != wanted:
            log.warning(
                f"{change} No accumulation makes up for that exactly: with {_ROUNDS}={rounds}, "
                f"the global batch is {ranks * rounds / wanted:.3g} times what it was."
            )
        elif rounds != self.asked[_ROUNDS]:
            log.info(f"{_ROUNDS}={rounds} keeps the global batch on {ranks} rank(s).")
        return GlobalBatch(self.asked, ranks, rounds)


def _batch_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the settings that size a batch. Each recipe's has that word in its name."""
    return {
        key: value
        for key, value in values.items()
        if key == _ROUNDS or ("batch" in key.rpartition(".")[2] and "evaluation." not in key)
    }
