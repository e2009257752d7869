"""The preference recipe's settings."""

from dataclasses import dataclass

from trainer.config.schema import DataSource, NonNegative, Positive
from trainer.recipes.ursa.settings import TuningRunSettings, TuningSettings


@dataclass(frozen=True, kw_only=True)
class PairSettings(TuningSettings):
    data: DataSource
    """Encoded pairs: a file, folder, glob, URL, list or weighted mixture."""
    beta: Positive = 20.0
    """How strongly the tuned model is held to its reference, the untuned model. It multiplies
    log-likelihoods in nats per code."""
    denoising_weight: NonNegative = 0.0
    """The weight of the ordinary denoising loss on the winner, which keeps its likelihood from
    falling."""

    @property
    def reference_passes(self) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(TuningRunSettings):
    preference: PairSettings

    @property
    def tuning(self) -> PairSettings:
        return self.preference
