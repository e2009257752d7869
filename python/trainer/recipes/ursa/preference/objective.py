"""The Diffusion-DPO loss, with the likelihood of the clean codes in place of a squared error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.config.settings import Backend
from trainer.engine.preferences import pair_scores
from trainer.models.ursa.denoising import corrupted
from trainer.models.ursa.path import MetricPath
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.preference.data import Pairs
from trainer.recipes.ursa.preference.networks import Networks
from trainer.recipes.ursa.preference.settings import TuningSettings


@dataclass(frozen=True)
class Objective:
    networks: Networks
    path: MetricPath
    tuning: TuningSettings
    backend: Backend

    def __call__(self, pairs: Pairs, draws: Draws) -> dict[str, Tensor]:
        """The loss and metrics of each pair. Its winner and loser share their time and noise."""
        networks, tuning = self.networks, self.tuning
        prompt_ids, *sides = (send(part, self.path.vectors.device) for part in pairs)
        noisy = [corrupted(self.path, codes, draws, False, self.backend) for codes in sides]
        inputs = prompt_ids.repeat(2, 1), torch.cat(noisy), torch.cat(sides)
        with torch.no_grad():
            reference = self._log_likelihoods(networks.reference, None, *inputs)
        policy = self._log_likelihoods(networks.policy, networks.adapter, *inputs)
        # Subtracted before the mean is taken: the two nearly cancel, and beta magnifies the rest.
        winner, loser = (policy - reference).mean(1).chunk(2)
        scores = pair_scores(tuning.beta * winner, tuning.beta * loser)
        denoising = -policy[: len(winner)].mean(1)
        return {
            "loss": scores["loss"] + tuning.denoising_weight * denoising,
            "preference_loss": scores["loss"],
            "accuracy": scores["accuracy"],
            "margin": scores["margins"],
            "winner_drift": winner,
            "loser_drift": loser,
        }

    def _log_likelihoods(
        self, network: URSA, adapter: str | None, prompt_ids: Tensor, noisy: Tensor, clean: Tensor
    ) -> Tensor:
        """[B, N], of each clean code."""
        return -network.lm_head(
            network.model(prompt_ids, noisy, adapter),
            cross_entropy,
            clean.flatten(1),
            ignore_index=None,
            reduction="none",
            backend=self.backend,
        )
