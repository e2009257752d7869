"""Scores of decoded frames, by the image model or installed scorer that the user names."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.compute.world import World
from trainer.io.terminal import progress_bar
from trainer.models.scorer import Assessment, Assessor
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.scoring.scores import frame_consistency, frechet_distance


def open_image_model(name: str, teacher: URSACheckpoint) -> Assessor:
    """Load a model or scorer on the CPU, and check that the teacher's codes can be decoded."""
    teacher.decoder.check_weights()
    return Assessor(name)


class FrameJudge:
    """Decodes sets of samples and scores their frames. The ranks share the clips."""

    def __init__(self, model: Assessor, teacher: URSACheckpoint, world: World) -> None:
        self._model, self._world = model.to(world.device), world
        self._decoder = teacher.decoder.load(world.device)

    def scores(
        self, prompts: Sequence[str], reference: Tensor, sets: Sequence[Tensor]
    ) -> list[dict[str, float]]:
        """Return each set's scores on every rank, without those that do not apply.

        Codes are [prompts × samples, *grid], with each prompt's samples together.
        """
        model = self._model
        target = _features(self._assess(prompts, reference)) if model.gives_features else None
        scores: list[dict[str, float]] = [{} for _ in sets]
        for found, codes in zip(scores, sets, strict=True):
            clips = self._assess(prompts, codes)
            if target is not None:
                found |= _feature_scores(_features(clips), target)
            if model.gives_scores:
                matches = torch.tensor([clip.score for clip in clips], dtype=torch.float64)
                found |= _prompt_match(matches.view(len(prompts), -1))
        return scores

    def _assess(self, prompts: Sequence[str], codes: Tensor) -> list[Assessment]:
        world, per_prompt = self._world, len(codes) // len(prompts)
        share = torch.arange(len(codes)).tensor_split(world.size)[world.rank].tolist()

        def assess_share() -> list[Assessment]:
            assessed = []
            with progress_bar("scoring frames", len(share)) as advance:
                for index in share:
                    clip = self._decoder.clip(codes[index].to(world.device))
                    assessed.append(self._model.assess(clip, prompts[index // per_prompt]))
                    advance()
            return assessed

        return [clip for part in world.together(assess_share) for clip in part]


def _features(clips: Sequence[Assessment]) -> Tensor:
    return torch.stack([clip.features for clip in clips if clip.features is not None])


def _feature_scores(features: Tensor, reference: Tensor) -> dict[str, float]:
    """Score features [samples, frames, dimensions]. Pictures have no consistency."""
    scores = {"frame_frechet": frechet_distance(features.flatten(0, 1), reference.flatten(0, 1))}
    if features.shape[1] > 1:
        scores["frame_consistency"] = frame_consistency(features)
    return scores


def _prompt_match(matches: Tensor) -> dict[str, float]:
    """Average matches [prompts, samples]. The error is over prompts, whose samples are alike."""
    by_prompt = matches.mean(1)
    scores = {"prompt_match": float(by_prompt.mean())}
    if len(by_prompt) > 1:
        scores["prompt_match_error"] = float(by_prompt.std() / len(by_prompt) ** 0.5)
    return scores
