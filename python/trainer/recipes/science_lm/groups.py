"""The groups that Vortex's file and the science_lm recipe's settings have in common."""

from dataclasses import astuple, dataclass
from itertools import pairwise
from math import isclose

from trainer.config.schema import Files, Fixed, Fraction, NonNegative, Text
from trainer.errors import SettingError

# One corpus, or several sources by name.
Corpus = Files | dict[Text, Files]


@dataclass(frozen=True, kw_only=True)
class LossWeights:
    lm_loss: NonNegative = 1.0
    """The weight of next-token prediction."""
    equation_loss: NonNegative = 0.3
    """The weight of next-token prediction within equations."""
    domain_loss: Fixed[NonNegative] = 0.1
    """The weight of the domain head's loss. At 0, that head is frozen and in no checkpoint."""
    citation_loss: Fixed[NonNegative] = 0.1
    """The weight of the citation head's loss. At 0, that head is frozen and in no checkpoint."""
    numerical_loss: NonNegative = 0.2
    """The weight of the expected distance to a target digit."""

    def __post_init__(self) -> None:
        if not any(astuple(self)):
            raise SettingError("lm_loss", "and all the other weights are 0: nothing would train.")


@dataclass(frozen=True, kw_only=True)
class Stage:
    name: Text
    # Fractions of the run.
    start: Fraction
    end: Fraction
    # Shares of the documents drawn, by source. Null takes those that go with the name.
    mixture: dict[Text, NonNegative] | None = None

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise SettingError("end", f"must be after start, which is {self.start:g}.")
        if self.mixture and not any(self.mixture.values()):
            raise SettingError("mixture", "needs a share above 0.")


def plain_name(domain: str) -> str:
    """The same for "Earth Science" and "earth_science"."""
    return "_".join(domain.casefold().replace("-", " ").split())


def usual_stages() -> list[Stage]:
    names, edges = ("foundation", "domain", "reasoning", "integration"), (0.0, 0.2, 0.5, 0.8, 1.0)
    ranges = zip(names, pairwise(edges), strict=True)
    return [Stage(name=name, start=start, end=end) for name, (start, end) in ranges]


def check_stages(stages: list[Stage]) -> None:
    """Every step must belong to exactly one stage."""
    ordered = sorted(stages, key=lambda stage: stage.start)
    ends = [("the start of the run", 0.0), *((stage.name, stage.end) for stage in ordered)]
    starts = [*((stage.name, stage.start) for stage in ordered), ("the end of the run", 1.0)]
    for (before, end), (after, start) in zip(ends, starts, strict=True):
        if not isclose(end, start, abs_tol=1e-9):
            fault = "a gap" if end < start else "an overlap"
            low, high = sorted((end, start))
            raise SettingError(
                "curriculum_stages",
                f"has {fault} from {low:g} to {high:g}, between {before} and {after}.",
            )
