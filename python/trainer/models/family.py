"""The arguments of the `sample` command, and each rank's share of the work."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from trainer.errors import UserError
from trainer.io.limits import (
    MAX_FPS,
    MAX_FRAMES,
    MAX_PROMPT_TOKENS,
    MAX_SAMPLER_STEPS,
    MAX_SAMPLES,
    MAX_SIDE,
)
from trainer.io.locks import first_free_number

if TYPE_CHECKING:
    from trainer.io.benchmarks import Benchmark

T = TypeVar("T")

_ALWAYS_USED = (
    "prompts",
    "output",
    "seed",
    "batch_size",
    "device",
    "compiled",
    "first_number",
    "ranks",
)
_RANGES = {
    **dict.fromkeys(("batch_size", "samples_per_prompt", "guidance"), (1, math.inf)),
    **dict.fromkeys(("frames", "video_frames"), (1, MAX_FRAMES)),
    **dict.fromkeys(("height", "width"), (1, MAX_SIDE)),
    "steps": (1, MAX_SAMPLER_STEPS),
    "prompt_length": (1, MAX_PROMPT_TOKENS),
    "fps": (1, MAX_FPS),
    "motion": (0, math.inf),
    "condition_noise": (0, 1),
    "seed": (0, 2**63 - 1),
}


class Ranks(Protocol):
    """As much of the engine's `World` as sampling needs."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def on_leader(self, action: Callable[[], T]) -> T: ...
    def gather(self, value: T) -> list[T]: ...


class Alone:
    rank, size = 0, 1

    def on_leader(self, action: Callable[[], T]) -> T:
        return action()

    def gather(self, value: T) -> list[T]:
        return [value]


class Sample(NamedTuple):
    # Of its prompt, among the request's.
    place: int
    # Among that prompt's samples.
    number: int


@dataclass(frozen=True)
class Batch:
    """One sample of each of some neighbouring prompts. Key its noise by `seed` and place."""

    places: range
    number: int
    seed: int

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(place, self.number) for place in self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """None leaves a choice to what was recorded with the weights."""

    prompts: list[str]
    output: Path
    weights: str | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    motion: float | None = None
    frames: int | None = None
    height: int | None = None
    width: int | None = None
    prompt_length: int | None = None
    # Files or, from Python, pixels.
    image: Any = None
    video: Any = None
    video_frames: int | None = None
    condition_noise: float | None = None
    layout: "Benchmark | None" = None
    samples_per_prompt: int = 1
    format: str | None = None
    fps: int = 12
    seed: int = 0
    batch_size: int = 1
    device: str = "auto"
    # Whether training.compile is set, for the run or for this command.
    compiled: bool = False
    # Of the files' names, if the command has reserved them.
    first_number: int | None = None
    ranks: Ranks = field(default_factory=Alone)

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (least <= value <= most and math.isfinite(value)):
                allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise UserError(f"{_flag(name)} must be {allowed}, not {value}.")
        if self.count > MAX_SAMPLES:
            raise UserError(
                f"That is {self.count:,} samples, and one command makes at most {MAX_SAMPLES:,}. "
                "Lower --samples-per-prompt, or give fewer prompts."
            )

    @property
    def count(self) -> int:
        return len(self.prompts) * self.samples_per_prompt

    def refuse_all_but(self, *used: str, making: str = "text") -> None:
        """Refuse the options that a recipe would otherwise ignore."""
        names = (option.name for option in fields(self))
        self.refuse(*(name for name in names if name not in (*_ALWAYS_USED, *used)), making=making)

    def refuse(self, *unused: str, making: str) -> None:
        for option in fields(self):
            if option.name in unused and getattr(self, option.name) != option.default:
                raise UserError(f"{_flag(option.name)} does not apply to {making}.")

    def samples(self) -> list[Sample]:
        """Every prompt's first sample, then every prompt's second, and so on."""
        numbers, places = range(self.samples_per_prompt), range(len(self.prompts))
        return [Sample(place, number) for number in numbers for place in places]

    def batches(self, wanted: Sequence[Sample] | None = None) -> list[Batch]:
        """This rank's share of all the samples, or of those that are `wanted`."""
        wanted, ranks = self.samples() if wanted is None else wanted, self.ranks
        # Rounded up, so that the first rank, whose progress is shown, has as much as any.
        start, stop = (math.ceil(len(wanted) * (ranks.rank + n) / ranks.size) for n in (0, 1))
        batches: list[Batch] = []
        for place, number in wanted[start:stop]:
            first, last = place, batches[-1] if batches else None
            is_next = last is not None and (last.places.stop, last.number) == (place, number)
            if is_next and len(batches[-1]) < self.batch_size:
                first = batches.pop().places.start
            batches.append(Batch(range(first, place + 1), number, derived_seed(self.seed, number)))
        return batches

    def stems(self, digits: int = 4) -> dict[Sample, Path]:
        """A numbered name for each sample, in the order of the prompts. Every rank must ask."""
        first = self.first_number
        if first is None:
            first = self.ranks.on_leader(lambda: first_free_number(self.output))
        numbers = {sample: number for number, sample in enumerate(sorted(self.samples()), first)}
        return {sample: self.output / f"{numbers[sample]:0{digits}d}" for sample in self.samples()}


def derived_seed(seed: int, number: int) -> int:
    """Number 0 keeps `seed`. A sum would give the others the noise of a run with the next seed."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8]) >> 1


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
