"""Judge decoded clips with what a user names: an installed scorer, or else an image model."""

import math
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import NamedTuple, Protocol, Self, SupportsFloat, runtime_checkable

import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.io.media import Clip
from trainer.models.family import MOTION_PREFIX
from trainer.models.image_model import ImageModel, image_model_digest
from trainer.models.pretrained import refusing

_GROUP = "trainer.scorers"


@runtime_checkable
class Scorer(Protocol):
    """Rates a clip for its prompt. A package registers the class under `trainer.scorers`.

    The class is called without arguments, and should load its weights on the CPU.
    """

    def to(self, device: torch.device, /) -> object:
        """Move to the device on which `score` is to run."""

    def score(self, clip: Clip, prompt: str, /) -> float:
        """Rate uint8 RGB frames, [frames, height, width, 3]. Higher is better."""


class Assessment(NamedTuple):
    # None from a model that reads no text.
    score: float | None
    # [frames, dimensions], from an image model.
    features: Tensor | None


class Assessor:
    """Gives every kind of scorer one interface. It starts on the CPU."""

    def __init__(self, name: str) -> None:
        self.name, point = name, _installed(name)
        self._model = _load(point) if point else ImageModel(name)

    @property
    def gives_features(self) -> bool:
        return isinstance(self._model, ImageModel)

    @property
    def gives_scores(self) -> bool:
        return not isinstance(self._model, ImageModel) or self._model.reads_text

    def to(self, device: torch.device) -> Self:
        self._model.to(device)
        return self

    @torch.no_grad()
    def assess(self, clip: Clip, prompt: str) -> Assessment:
        """Judge a clip by its prompt, less any motion prefix, which says nothing of the content."""
        if prefix := MOTION_PREFIX.match(prompt):
            prompt = prompt[prefix.end() :]
        if not isinstance(model := self._model, ImageModel):
            return Assessment(self._checked(model.score(clip, prompt), prompt), None)
        features = model.features(clip)
        score = self._checked(model.match(features, prompt), prompt) if model.reads_text else None
        return Assessment(score, features)

    def _checked(self, score: object, prompt: str) -> float:
        with refusing(f"{self.name} gave {score!r:.40} for a clip of {prompt!r:.60}"):
            if not (isinstance(score, SupportsFloat) and math.isfinite(score)):
                raise ValueError("a score must be one finite number.")
            return float(score)


def scorer_fingerprint(name: str) -> str:
    """Return a text that changes with a model's files, or with an installed scorer's version."""
    if point := _installed(name):
        return f"{point.value} {point.dist and point.dist.version}"
    return image_model_digest(name)


def _installed(name: str) -> EntryPoint | None:
    """Return the entry point of that name, or None if the name may be a folder or a hub id."""
    points = entry_points(group=_GROUP)
    if name in points.names:
        return points[name]
    if "/" in name or Path(name).expanduser().exists():
        return None
    raise UserError(
        f"{name} is not a folder, a Hugging Face id or an installed scorer. "
        f"Installed scorers: {', '.join(sorted(points.names)) or 'none'}.",
        path=name,
    )


def _load(point: EntryPoint) -> Scorer:
    subject = f"The scorer {point.name} ({point.value})"
    with refusing(f"{subject} does not load"):
        scorer = point.load()()
    if not isinstance(scorer, Scorer):
        raise UserError(f"{subject} needs the methods to(device) and score(clip, prompt).")
    return scorer
