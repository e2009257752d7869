"""The model of a run: a causal language model, with two heads beside it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from trainer.compute.placement import COMPUTE_DTYPES, Place, release_gathered
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.terminal import log
from trainer.io.weights import write_safetensors
from trainer.models.causal_lm.family import CausalLM, CausalNetwork, position_limit
from trainer.models.causal_lm.probe import Behaviour, probe
from trainer.recipes.science_lm.objective import Heads
from trainer.recipes.science_lm.settings import ScienceSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "model"
_USUAL_LENGTH = 2048


class ScienceNetwork(CausalNetwork):
    """The heads lie beside the model, which therefore stays an ordinary causal LM."""

    def __init__(self, model: Any, settings: ScienceSettings) -> None:
        super().__init__(model)
        width, weights = model.get_output_embeddings().in_features, settings.loss_weights
        self.heads = Heads(width, len(settings.science_lm.domains))
        self.heads.domain.requires_grad_(weights.domain_loss > 0)
        self.heads.citation.requires_grad_(weights.citation_loss > 0)


class ScienceModel(CausalLM):
    def __init__(self, run: ScienceSettings, trained: Checkpoint | None = None) -> None:
        super().__init__(run.model, run.sampler, run.training, run.training.seed, trained)
        self._run = run

    def with_heads(self, place: Place, device: torch.device) -> ScienceNetwork:
        return self.place(place, device, ScienceNetwork(self.origin.outline(), self._run))

    def export(self, folder: Path) -> None:
        """Write the heads too, in a subfolder. One that never trained is all zeros."""
        super().export(folder)
        heads = ScienceNetwork(self.origin.outline(), self._run).heads.state_dict()
        weights = {name: torch.zeros(weight.shape) for name, weight in heads.items()}
        if saved := self.trained:
            weights |= {n: saved.read(f"heads.{n}") for n in heads if f"heads.{n}" in saved.names()}
        write_json(
            folder / "heads/config.json", {"version": 1, "domains": self._run.science_lm.domains}
        )
        write_safetensors(folder / "heads/heads.safetensors", weights)


def sequence_length(settings: ScienceSettings, model: Any) -> int:
    asked, limit = settings.science_lm.sequence_length, position_limit(model)
    if not asked:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    if limit and asked > limit:
        problem = f"sequence_length={asked} is beyond the model's {limit:,} positions"
        if not getattr(model.config.get_text_config(), "rope_parameters", None):
            raise UserError(f"{problem}.")
        log.warning(f"{problem}, so its rotary embedding extrapolates.")
    return asked


def behaviour_of(network: ScienceNetwork, settings: ScienceSettings, world: World) -> Behaviour:
    in_fp32 = COMPUTE_DTYPES[settings.training.mixed_precision] == torch.float32
    exact = in_fp32 and not (settings.model.quantization or settings.training.allow_tf32)
    found = probe(network, world.device, exact, settings.model.name_or_path)
    # Or the network's parameters would be the gathered copies, which no learner may hold.
    release_gathered(network)
    # Ranks must plan the same batches, even if their devices round differently.
    return dataclasses.replace(found, packs=all(world.gather(found.packs)))
