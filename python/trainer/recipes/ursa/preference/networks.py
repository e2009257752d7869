"""The policy and its reference: one network with an adapter, or two networks."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from trainer.compute.placement import Weights, overlaid
from trainer.models import lora
from trainer.models.ursa.checkpoint import URSACheckpoint
from trainer.models.ursa.config import TransformerConfig
from trainer.models.ursa.transformer import URSA
from trainer.recipes.ursa.preference.settings import PreferenceSettings, TuningSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "policy"
_ADAPTER = "tuned"


@dataclass(frozen=True)
class Networks:
    policy: URSA
    # Always called without an adapter, so it may be the policy itself.
    reference: URSA
    adapter: str | None

    def distinct(self) -> dict[str, URSA]:
        return {LEARNER: self.policy} | ({} if self.adapter else {"reference": self.reference})


def blueprints(config: TransformerConfig, tuning: TuningSettings) -> Networks:
    frozen = URSA(config).requires_grad_(False)
    if not tuning.lora_rank:
        return Networks(URSA(config), frozen, None)
    lora.add_adapter(frozen, _ADAPTER, tuning.lora_rank, tuning.lora_scale)
    return Networks(frozen, frozen, _ADAPTER)


def place_networks(
    place: Callable[[URSA, Weights], URSA],
    base: URSACheckpoint,
    settings: PreferenceSettings,
    trained: Checkpoint | None = None,
) -> Networks:
    networks = blueprints(base.config, settings.preference)
    if not networks.adapter and base.device.type != "cuda":
        # Only on a GPU do the losses round the policy's head to 16 bits, and beta magnifies any
        # gap. Marked as trained, the reference's stays in fp32 too. It never gets a gradient.
        networks.reference.lm_head.requires_grad_()
    shapes = {name: parameter.shape for name, parameter in networks.policy.named_parameters()}

    def initial(name: str, rows: slice) -> Tensor:
        if lora.adapter_of(name):
            return lora.initial_rows(settings.training.seed, name, shapes[name], rows)
        return base.weights.read(name, rows)

    for role, network in networks.distinct().items():
        place(network, overlaid(initial, trained if role == LEARNER else None, prefix=""))
    return networks
