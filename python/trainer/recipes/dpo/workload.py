"""The sizes of a step, for `plan` and for the meter."""

from typing import Any

from tokenstream import FileError
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Workload, more_rounds, network_size
from trainer.io.terminal import log
from trainer.models.lora.library import add_lora, lora_config
from trainer.models.sd3.folder import SD3Folder, transformer_blueprint
from trainer.models.sd3.footprint import PUBLISHED_CONFIGS, Footprint
from trainer.recipes.dpo.data import PairData
from trainer.recipes.dpo.pairs import Pairs
from trainer.recipes.dpo.settings import DPOSettings, PreferenceSettings

LEARNER = "actor"


def footprint_of(pairs: Pairs, config: Any) -> Footprint:
    *_, height, width = pairs.latents.shape
    return Footprint(config, height, width, text_tokens=pairs.prompts.tokens.shape[2])


def pair_flops(dpo: PreferenceSettings, footprint: Footprint) -> int:
    """A forward pass of each network, a backward one for inputs, and another for all weights."""
    return 2 * dpo.branches * (3 if dpo.lora_rank else 4) * footprint.flops


def make_workload(settings: DPOSettings) -> Workload:
    dpo, training = settings.dpo, settings.training
    policy = transformer_blueprint(PUBLISHED_CONFIGS.get(dpo.model) or SD3Folder(dpo.model).config)
    config = policy.model.config
    if dpo.lora_rank:
        add_lora(policy, lora_config(dpo))
    networks = [network_size(LEARNER, policy, settings.optimizer, training.ema_decay > 0)]
    if not dpo.lora_rank:
        networks.append(
            network_size("reference", policy.requires_grad_(False), settings.optimizer, 0)
        )

    footprint, size = _footprint(settings, config), dpo.batch_size_per_gpu
    sequences = 2 * dpo.branches * size
    itemsize = COMPUTE_DTYPES[training.mixed_precision].itemsize
    kept = footprint.activation_bytes(
        itemsize, bool(training.activation_checkpointing), not dpo.lora_rank
    )
    rounds = training.gradient_accumulation_steps * dpo.updates_per_step
    return Workload(
        networks=networks,
        transient={
            "position tables": len(networks) * sum(buffer.nbytes for buffer in policy.buffers()),
            "prompt embeddings": 4 * sequences * footprint.text_tokens * config.joint_attention_dim,
            "activations": sequences * kept,
        },
        forward_passes=2 * sequences * rounds,
        backward_passes=sequences * rounds,
        flops=size * rounds * pair_flops(dpo, footprint),
        savings=more_rounds(settings, size, "dpo.batch_size_per_gpu"),
        keeps_best=settings.evaluation.every > 0,
        export=4 * networks[0].trained,
    )


def _footprint(settings: DPOSettings, config: Any) -> Footprint:
    try:
        return footprint_of(PairData(settings, config).first_pairs(1)[0], config)
    except FileError as error:
        log.warning(f"Planning for 512 × 512 pictures and 333 text tokens, since {error}.")
        return Footprint(config, height=64, width=64, text_tokens=333)
