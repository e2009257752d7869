"""Diffusion-DPO, with the likelihood of the clean codes in place of a squared error."""

from statistics import fmean

import torch
from torch import Tensor

from fusedloss import cross_entropy
from trainer.compute.draws import Draws
from trainer.compute.tensors import send
from trainer.data.held_out import HeldOutRows
from trainer.errors import UserError
from trainer.io.files import digest
from trainer.models.preference_loss import pair_scores
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.preference.settings import PreferenceSettings
from trainer.recipes.ursa.tuning import Networks, Rows, Task, Tuning


class Preferring(Task[PreferenceSettings]):
    learner, code_columns, unit = "policy", ["codes_win", "codes_lose"], "pairs"

    def __init__(self, settings: PreferenceSettings, base: URSACheckpoint) -> None:
        if base.sampling.is_distilled:
            raise UserError(
                "preference.model is a distilled student, which gives no likelihood to outside "
                "clips. Tune its teacher, and distil the result."
            )
        super().__init__(settings, base)

    def scores(self, networks: Networks, rows: Rows, draws: Draws) -> dict[str, Tensor]:
        """Return each pair's loss and metrics. Its winner and loser share their time and noise."""
        own, backend = self.settings.preference, self.settings.training.loss_backend
        prompt_ids, *sides = (
            send(part, self.base.device) for part in (rows.prompt_ids, *rows.codes)
        )
        times, key = self.base.path.draw_times(draws), draws.key("noise")
        noisy = [self.base.path.corrupt(codes, times, key, backend) for codes in sides]
        inputs, clean = (prompt_ids.repeat(2, 1), torch.cat(noisy)), torch.cat(sides).flatten(1)

        def log_likelihoods(network: URSA, adapter: str | None) -> Tensor:
            options = {"ignore_index": None, "reduction": "none", "backend": backend}
            return -network.lm_head(
                network.model(*inputs, adapter), cross_entropy, clean, **options
            )

        assert networks.reference
        with torch.no_grad():
            reference = log_likelihoods(networks.reference, None)
        policy = log_likelihoods(networks.policy, networks.adapter)
        # Subtracted before the mean is taken: the two nearly cancel, and beta magnifies the rest.
        winner, loser = (policy - reference).mean(1).chunk(2)
        scores = pair_scores(own.beta * winner, own.beta * loser)
        denoising = -policy[: len(winner)].mean(1)
        return {
            "loss": scores["loss"] + own.denoising_weight * denoising,
            "preference_loss": scores["loss"],
            "accuracy": scores["accuracy"],
            "margin": scores["margins"],
            "winner_drift": winner,
            "loser_drift": loser,
        }

    def validate(self, networks: Networks, rows: HeldOutRows[Rows]) -> tuple[dict[str, float], str]:
        own, seed = self.settings.preference, self.settings.training.seed
        scores = rows.scores(
            lambda pairs, place: self.scores(networks, pairs, Draws(seed, 0, place))
        )
        basis = digest([rows.identity, seed, own.beta, own.denoising_weight])
        return {name: fmean(values) for name, values in scores.items()}, basis


class Preference(Tuning[PreferenceSettings]):
    task_type = Preferring
