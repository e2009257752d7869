"""Scores of decoded frames, on the features of an image model that the user names."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from trainer.compute.world import World
from trainer.io.terminal import progress_bar
from trainer.models.image_model import ImageModel
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.scoring.comparison import Comparison, Scores
from trainer.models.ursa.scoring.scores import frechet_distance


def open_image_model(name: str, teacher: URSACheckpoint) -> ImageModel:
    """On the CPU. Whatever would keep the frames from being scored is an error here."""
    teacher.decoder.check_weights()
    return ImageModel(name)


class FrameJudge:
    def __init__(self, model: ImageModel, teacher: URSACheckpoint, world: World) -> None:
        self._model, self._world = model.to(world.device), world
        self._decoder = teacher.decoder.load(world.device)

    def extended(
        self, comparison: Comparison, teacher_sets: Mapping[str, Tensor], student: Tensor
    ) -> Comparison:
        reference = self._features(teacher_sets["reference"]).flatten(0, 1)

        def extend(scores: Scores, codes: Tensor) -> Scores:
            features = self._features(codes)
            return {**scores, "frame_frechet": frechet_distance(features.flatten(0, 1), reference)}

        return replace(
            comparison,
            teacher=extend(comparison.teacher, teacher_sets["many_steps"]),
            teacher_at_one_step=extend(comparison.teacher_at_one_step, teacher_sets["one_step"]),
            student=extend(comparison.student, student),
        )

    def _features(self, codes: Tensor) -> Tensor:
        """[samples, frames, dimensions], on every rank. Each decodes a share, a clip at a time."""
        world, features = self._world, []
        share = codes.tensor_split(world.size)[world.rank]
        with progress_bar("scoring frames", len(share)) as advance:
            for grid in share:
                features.append(self._model.features(self._decoder.clip(grid.to(world.device))))
                advance()
        return torch.stack([clip for part in world.gather(features) for clip in part])
