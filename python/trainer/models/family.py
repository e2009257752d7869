"""What a family of models implements, and the request that `sample` gives it.

This module imports no torch, so that the command line can read the options quickly.
"""

import hashlib
import math
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from trainer.config.settings import Device, KernelSettings
from trainer.errors import UserError
from trainer.io import limits
from trainer.io.benchmarks import Benchmark

if TYPE_CHECKING:
    from trainer.compute.world import World

# The first that recognises a folder opens it, so the least particular comes last.
_BUILT_IN = (
    "trainer.models.ursa.family:URSAModel",
    "trainer.models.omnivoice.family:OmniVoiceModel",
    "trainer.models.diffusion_gemma.family:DiffusionGemmaModel",
    "trainer.models.causal_lm.family:CausalLM",
)
_GROUP = "trainer.models"
_FOR_EVERY_FAMILY = ("output", "samples_per_prompt", "seed", "batch_size", "device")
# What --motion puts before a prompt, as in "motion=9.0, ".
MOTION_PREFIX = re.compile(r"\s*motion=\d[\d.]*,?\s*")


class Flag(NamedTuple):
    """The help of an option of `sample`, and the range of a number."""

    help: str
    least: float | None = None
    most: float = math.inf


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """The options of `sample`, one flag each. None leaves a choice to the model's record."""

    output: Annotated[Path, Flag("The folder to add the files to.")] = Path("samples")
    samples_per_prompt: Annotated[int, Flag("Samples of each prompt.", 1)] = 1
    seed: Annotated[int, Flag("Seeds the noise.", 0, 2**63 - 1)] = 0
    batch_size: Annotated[int, Flag("Prompts to sample at once.", 1)] = 1
    device: Annotated[Device, Flag("Where to run.")] = "auto"
    steps: Annotated[int | None, Flag("Sampler steps.", 1, limits.MAX_SAMPLER_STEPS)] = None
    corrected_jumps: Annotated[
        bool, Flag("Keep an URSA teacher on its path, so that it needs fewer --steps.")
    ] = False
    guidance: Annotated[float | None, Flag("Guidance scale; 1 is none.", 1)] = None
    negative_prompt: Annotated[str | None, Flag("What to guide away from.")] = None
    motion: Annotated[float | None, Flag("A motion score to prefix.", 0)] = None
    frames: Annotated[int | None, Flag("Frames of video or speech.", 1, limits.MAX_FRAMES)] = None
    height: Annotated[int | None, Flag("In pixels.", 1, limits.MAX_SIDE)] = None
    width: Annotated[int | None, Flag("In pixels.", 1, limits.MAX_SIDE)] = None
    prompt_length: Annotated[
        int | None, Flag("Tokens to pad prompts to.", 1, limits.MAX_PROMPT_TOKENS)
    ] = None
    # From Python, these two may also be pixels.
    image: Annotated[Path | None, Flag("A picture to start each video from.")] = None
    video: Annotated[Path | None, Flag("A video to continue.")] = None
    video_frames: Annotated[
        int | None, Flag("How many of its last frames to start from.", 1, limits.MAX_FRAMES)
    ] = None
    condition_noise: Annotated[float | None, Flag("Noise on --image or --video.", 0, 1)] = None
    format: Annotated[
        Literal["mp4", "gif", "png"] | None, Flag("Default: mp4 for video, else png.")
    ] = None
    fps: Annotated[int, Flag("Frames per second.", 1, limits.MAX_FPS)] = 12

    def __post_init__(self) -> None:
        for name, _, (_, least, most) in self.flags():
            value = getattr(self, name)
            if least is None or value is None:
                continue
            if not (least <= value <= most and math.isfinite(value)):
                allowed = f"at least {least}" if most == math.inf else f"from {least} to {most}"
                raise UserError(f"{_dashed(name)} must be {allowed}, not {value}.")

    @staticmethod
    def flags() -> Iterator[tuple[str, Any, Flag]]:
        """Yield each option's name, type and flag."""
        for name, annotation in SampleOptions.__annotations__.items():
            yield name, annotation.__origin__, annotation.__metadata__[0]

    def refuse(self, *unused: str, making: str) -> None:
        """Refuse those of the named options that were given."""
        for option in fields(self):
            if option.name in unused and getattr(self, option.name) != option.default:
                raise UserError(f"{_dashed(option.name)} does not apply to {making}.")


class Sample(NamedTuple):
    # Its prompt's index in the request.
    place: int
    # Its index among that prompt's samples.
    number: int


@dataclass(frozen=True)
class Batch:
    """Consecutive prompts, with one sample each. Key its noise by `seed` and place."""

    places: range
    number: int
    seed: int

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(place, self.number) for place in self.places)

    def __len__(self) -> int:
        return len(self.places)


@dataclass(frozen=True, kw_only=True)
class SampleRequest(SampleOptions):
    """The prompts to sample, with the options and the ranks that share the work."""

    prompts: list[str]
    world: "World"
    layout: Benchmark | None = None
    # The first of the numbers that the command has reserved for its files' names.
    first_number: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.count > limits.MAX_SAMPLES:
            raise UserError(
                f"That is {self.count:,} samples, and one command makes at most "
                f"{limits.MAX_SAMPLES:,}. Lower --samples-per-prompt, or give fewer prompts."
            )

    @property
    def count(self) -> int:
        return len(self.prompts) * self.samples_per_prompt

    def samples(self) -> list[Sample]:
        """List every prompt's first sample, then every prompt's second, and so on."""
        numbers, places = range(self.samples_per_prompt), range(len(self.prompts))
        return [Sample(place, number) for number in numbers for place in places]

    def batches(self, wanted: Sequence[Sample] | None = None) -> list[Batch]:
        """Return this rank's share of all the samples, or of those that are `wanted`."""
        wanted, world = self.samples() if wanted is None else wanted, self.world
        # Rounded up, so that the first rank, whose progress is shown, has as much as any.
        start, stop = (math.ceil(len(wanted) * (world.rank + n) / world.size) for n in (0, 1))
        batches: list[Batch] = []
        for place, number in wanted[start:stop]:
            first, last = place, batches[-1] if batches else None
            is_next = last is not None and (last.places.stop, last.number) == (place, number)
            if is_next and len(batches[-1]) < self.batch_size:
                first = batches.pop().places.start
            batches.append(Batch(range(first, place + 1), number, derived_seed(self.seed, number)))
        return batches

    def file(self, sample: Sample, suffix: str = "", digits: int = 4) -> Path:
        """Return a sample's path. Files are numbered in the order of the prompts."""
        number = self.first_number + sample.place * self.samples_per_prompt + sample.number
        return self.output / f"{number:0{digits}d}{suffix}"


@dataclass(frozen=True, kw_only=True)
class Description:
    """What a family says of a model on the card of its export."""

    title: str = "A trained model"
    # A sentence on how the weights came from the base model's. None if they are the same.
    method: str | None = "It was trained as the table says."
    # The folder or hub id of the model that it started from, and the folder with that one's files.
    base: str | Path | None = None
    base_folder: Path | None = None
    base_role: str = "Base model"
    # The hub's names for the library that loads it and for its task.
    library: str | None = None
    task: str | None = None
    # Python that loads it from "MODEL", and whether `sample` opens it without its run.
    usage: str | None = None
    can_sample: bool = True


def tuning_method(objective: str, lora_rank: int | None) -> str:
    """Return a `Description`'s method for a model whose export has any adapter merged in."""
    if lora_rank:
        return f"It was trained {objective}, through a LoRA of rank {lora_rank} that is merged in."
    return f"It was trained {objective}."


class Model(ABC):
    """A model to sample or export, wherever its weights came from. Each family has a subclass."""

    # The options that apply besides those of every family: fields of `SampleOptions`, `layout`
    # and `weights`. The commands refuse the rest.
    options: ClassVar[Collection[str]] = ()
    # What it makes, for that refusal.
    makes: ClassVar[str] = "text"
    # The commands set up attention as this says.
    kernels: KernelSettings = KernelSettings()

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        """Return whether `open` can read a folder, of which only the configs may be there yet."""
        return False

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        """Open a folder or hub id, with the command's `a.b=value` settings and `--weights`."""
        raise NotImplementedError

    @abstractmethod
    def sample(self, request: SampleRequest) -> None:
        """Write the files of `request.batches()`. Every rank calls this."""

    @abstractmethod
    def export(self, folder: Path) -> None:
        """Write the weights to an empty folder, in the layout of the model's own library."""

    def describe(self) -> Description:
        """Return what the card of an export says of this model, besides its run's scores."""
        return Description()

    def evaluate(self, overrides: dict[str, str], output: Path) -> Path:
        """Score a model that has no run, write the scores in `output`, and return their file."""
        raise UserError("This kind of model can be evaluated only as a run. Give the run's folder.")

    def check(self, request: SampleRequest) -> None:
        """Refuse the options that this family would ignore."""
        names = {*SampleOptions.__annotations__, "layout"}
        request.refuse(*names - {*_FOR_EVERY_FAMILY, *self.options}, making=self.makes)


def family_of(folder: Path) -> type[Model] | None:
    """Return the first family that recognises a folder. Installed packages' families come first."""
    added = [point.value for point in entry_points(group=_GROUP)]
    families = map(_load_family, [*added, *_BUILT_IN])
    return next((family for family in families if family.recognises(folder)), None)


def _load_family(name: str) -> type[Model]:
    try:
        family = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The model family {name}, of the entry point group {_GROUP}, does not load: {error}. "
            "Mend or uninstall its package."
        ) from None
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise UserError(f"The entry point {name} in {_GROUP} must name a subclass of api.Model.")
    return family


def derived_seed(seed: int, number: int) -> int:
    """Hash a number into a seed; 0 keeps the seed. A sum would repeat the next seed's noise."""
    if number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8]) >> 1


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"
