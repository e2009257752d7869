"""The policy and its reference: one network with an adapter, or two networks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor

from trainer.compute.placement import for_inference, overlaid
from trainer.compute.world import World
from trainer.engine.recipe import SavedRun
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import library as peft_lora
from trainer.models.sd3.flow import Prompts, predict
from trainer.models.sd3.folder import SD3Folder, transformer_blueprint
from trainer.recipes.dpo.settings import DPOSettings, PreferenceSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "actor"
MODEL_SETTING = "dpo.model"


@dataclasses.dataclass(frozen=True)
class Networks:
    trained: LibraryNetwork
    frozen_copy: LibraryNetwork | None
    guidance_scale: float

    def policy(self, noisy: Tensor, timesteps: Tensor, prompts: Prompts) -> Tensor:
        return predict(self.trained, self.guidance_scale, noisy, timesteps, prompts)

    def reference(self, noisy: Tensor, timesteps: Tensor, prompts: Prompts) -> Tensor:
        network = self.frozen_copy or self.trained
        with peft_lora.without_adapter(network):
            return predict(network, self.guidance_scale, noisy, timesteps, prompts)


def lora_config(dpo: PreferenceSettings) -> LoraConfig:
    return peft_lora.lora_config(dpo.rank, dpo.alpha, dpo.lora_targets)


def place_networks(
    place: Callable[[LibraryNetwork, Reader], Any],
    base: SD3Folder,
    settings: DPOSettings,
    trained: Checkpoint | None = None,
) -> Networks:
    dpo, policy = settings.dpo, transformer_blueprint(base.config)
    read, copy = policy.reader(base.weights), None
    if dpo.lora_rank:
        peft_lora.add_lora(policy, lora_config(dpo))
        read = peft_lora.with_fresh_adapter(policy, read, settings.training.seed)
    else:
        copy = transformer_blueprint(base.config)
        _round_alike(policy, copy)
        place(copy, copy.reader(base.weights))
    place(policy, overlaid(read, trained))
    return Networks(policy, copy, dpo.guidance_scale)


def _round_alike(policy: LibraryNetwork, copy: LibraryNetwork) -> None:
    """Freeze the copy, but keep its outputs the policy's bit for bit: beta magnifies any gap."""
    # Autocast rounds matrices the same whatever type they are kept in, but not the norms' weights.
    # Marked as trained, those stay in fp32 like the policy's. They never get a gradient.
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    # For a strided input, torch picks one kernel if the weight trains and another if not.
    for module in (*policy.modules(), *copy.modules()):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def saved_base(run: SavedRun[DPOSettings]) -> SD3Folder:
    base = SD3Folder(run.settings.dpo.model)
    run.check_inputs(base.inputs(MODEL_SETTING))
    return base


def load_networks(run: SavedRun[DPOSettings], base: SD3Folder, device: torch.device) -> Networks:
    """As of the checkpoint, whole on one device, and in the precision of training."""
    place = for_inference(World(device=device), run.settings.training).place
    return place_networks(place, base, run.settings, run.weights(LEARNER))
