"""The teacher, the student and the aux: three networks, or one with two adapters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.compute.draws import normal_rows
from trainer.compute.placement import Weights
from trainer.engine.engine import Engine
from trainer.engine.metrics import Meter
from trainer.models import lora
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import URSA, Branches
from trainer.recipes.ursa.distill.settings import DiMOSettings

ROLES = ("teacher", "student", "aux")


@dataclass(frozen=True)
class Role:
    """A network as one of the three uses it. Its work is counted on the meter."""

    network: URSA
    adapter: str | None
    meter: Meter

    def __call__(self, codes: Tensor, cond: Tensor | None, uncond: Tensor | None) -> Branches:
        prompts = [ids for ids in (cond, uncond) if ids is not None]
        self.count(codes, prompts[0], branches=len(prompts))
        return self.network.branches(codes, cond, uncond, self.adapter)

    def head(
        self, hidden: Tensor | None, operation: Callable[..., Tensor], *a: Any, **k: Any
    ) -> Tensor:
        assert hidden is not None
        self.count_head(hidden[..., 0].numel())
        return self.network.lm_head(hidden, operation, *a, **k)

    def count(self, codes: Tensor, prompt_ids: Tensor, branches: int) -> None:
        sequences, length = branches * len(codes), prompt_ids.shape[1] + 1 + codes[0].numel()
        flops = self.network.config.backbone_flops(length)
        if torch.is_grad_enabled():
            flops += self.network.config.backward_flops(length, trains_weights=not self.adapter)
        self.meter.count(passes=sequences, flops=sequences * flops)

    def count_head(self, tokens: int) -> None:
        # Backward takes one more product for the inputs, and one for weights that train.
        products = 1 if not torch.is_grad_enabled() else 2 if self.adapter else 3
        self.meter.count(flops=self.network.config.head_flops(tokens) * products)

    def trained(self) -> dict[str, nn.Parameter]:
        parameters = self.network.named_parameters()
        return {name: p for name, p in parameters if lora.adapter_of(name) == self.adapter}


def blueprints(config: TransformerConfig, dimo: DiMOSettings) -> dict[str, URSA]:
    """Build the distinct networks on the meta device, named by the first role that uses each."""
    teacher = URSA(config).requires_grad_(False)
    if dimo.lora_rank:
        for adapter in ("student", "aux"):
            lora.add_adapter(teacher, adapter, dimo.lora_rank, dimo.lora_scale)
        return {"teacher": teacher}
    return {"teacher": teacher, "student": URSA(config), "aux": URSA(config)}


def place_roles(
    engine: Engine, config: TransformerConfig, stored: Weights, dimo: DiMOSettings, seed: int
) -> dict[str, Role]:
    """Place the three roles. All start as the teacher, and the aux then gets its noise."""

    def starting_weights(role: str, network: URSA) -> Weights:
        shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

        def read(name: str, rows: slice) -> Tensor:
            adapter, shape = lora.adapter_of(name), shapes[name]
            weight = lora.initial_rows(seed, name, shape, rows) if adapter else stored(name, rows)
            if (adapter or role) == "aux" and dimo.aux_noise_std:
                noise = normal_rows(seed, f"noise on {name}", shape, rows)
                return weight.float().add(noise, alpha=dimo.aux_noise_std)
            return weight

        return read

    networks = {
        role: engine.place(network, starting_weights(role, network))
        for role, network in blueprints(config, dimo).items()
    }
    return {
        role: Role(networks[role], None, engine.meter)
        if role in networks
        else Role(networks["teacher"], role, engine.meter)
        for role in ROLES
    }
