"""The network that is trained, and the weights that it starts from."""

import math

import torch
from torch import Tensor

from trainer.compute.draws import normal_rows
from trainer.compute.placement import Weights
from trainer.models import lora
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.denoise.settings import DenoiseSettings, ObjectiveSettings

ADAPTER = "tuned"


def blueprint(config: TransformerConfig, objective: ObjectiveSettings) -> URSA:
    network = URSA(config).requires_grad_(not objective.lora_rank)
    if objective.lora_rank:
        lora.add_adapter(network, ADAPTER, objective.lora_rank, objective.lora_scale)
    return network


def starting_weights(network: URSA, base: URSACheckpoint, settings: DenoiseSettings) -> Weights:
    seed = settings.training.seed
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        shape = shapes[name]
        if lora.adapter_of(name):
            return lora.initial_rows(seed, name, shape, rows)
        if not settings.denoise.from_scratch:
            return base.weights.read(name, rows)
        if len(shape) == 1:
            return torch.ones(rows.stop - rows.start)
        return normal_rows(seed, name, shape, rows) * 0.5 / math.sqrt(shape[1])

    return read
