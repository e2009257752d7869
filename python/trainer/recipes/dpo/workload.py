"""The work and memory of a step, for `plan` and for the meter."""

from dataclasses import dataclass
from typing import Any

from tokenstream import FileError
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Workload, more_rounds, network_size
from trainer.io.terminal import log
from trainer.models.lora.library import add_lora, lora_config
from trainer.models.sd3.folder import SD3Folder, transformer_blueprint
from trainer.recipes.dpo.data import PairData, Pairs
from trainer.recipes.dpo.settings import DPOSettings, PreferenceSettings

# What a block keeps for its backward pass, in vectors of the model's width for each token.
_KEPT = 11
_KEPT_FOR_TRAINED_WEIGHTS = 9
_KEPT_BY_SECOND_ATTENTION = 6
# Norms of queries and keys keep their inputs in fp32, and their outputs.
_QK_NORM_FP32_VECTORS = 2

# So that `plan` needs no access to a gated repository.
PUBLISHED_CONFIGS = {
    "stabilityai/stable-diffusion-3.5-medium": {
        "num_layers": 24,
        "num_attention_heads": 24,
        "caption_projection_dim": 1536,
        "pos_embed_max_size": 384,
        "dual_attention_layers": list(range(13)),
        "qk_norm": "rms_norm",
    },
}
LEARNER = "actor"


@dataclass(frozen=True)
class Footprint:
    config: Any
    # Of a latent.
    height: int
    width: int
    text_tokens: int

    @property
    def image_tokens(self) -> int:
        return self.height * self.width // self.config.patch_size**2

    @property
    def _tokens(self) -> int:
        return self.image_tokens + self.text_tokens

    @property
    def _model_width(self) -> int:
        return self.config.num_attention_heads * self.config.attention_head_dim

    @property
    def flops(self) -> int:
        """The FLOPs of a forward pass through the blocks."""
        width, joint, image = self._model_width, self._tokens, self.image_tokens
        block = 24 * joint * width**2 + 4 * joint**2 * width
        second_attention = 8 * image * width**2 + 4 * image**2 * width
        dual = len(self.config.dual_attention_layers)
        return self.config.num_layers * block + dual * second_attention

    def activation_bytes(self, itemsize: int, checkpointing: bool, trains_all: bool) -> int:
        layers, dual = self.config.num_layers, len(self.config.dual_attention_layers)
        norms = 4 * _QK_NORM_FP32_VECTORS * bool(self.config.qk_norm)
        block = self._tokens * (itemsize * (_KEPT + _KEPT_FOR_TRAINED_WEIGHTS * trains_all) + norms)
        second_attention = self.image_tokens * (itemsize * _KEPT_BY_SECOND_ATTENTION + norms)
        if checkpointing:
            kept = layers * self._tokens * itemsize + block + min(dual, 1) * second_attention
        else:
            kept = layers * block + dual * second_attention
        return kept * self._model_width


def footprint_of(pairs: Pairs, config: Any) -> Footprint:
    *_, height, width = pairs.latents.shape
    return Footprint(config, height, width, text_tokens=pairs.prompts.tokens.shape[2])


def pair_flops(dpo: PreferenceSettings, footprint: Footprint) -> int:
    """Count a pair's FLOPs: two forward passes, and a backward one for inputs and any weights."""
    return 2 * dpo.branches * (3 if dpo.lora_rank else 4) * footprint.flops


def make_workload(settings: DPOSettings) -> Workload:
    dpo, training = settings.dpo, settings.training
    policy = transformer_blueprint(PUBLISHED_CONFIGS.get(dpo.model) or SD3Folder(dpo.model).config)
    config = policy.model.config
    if dpo.lora_rank:
        add_lora(policy, lora_config(dpo))
    networks = [network_size(LEARNER, policy, settings.optimizer, training.ema_decay > 0)]
    if not dpo.lora_rank:
        frozen = policy.requires_grad_(False)
        networks.append(network_size("reference", frozen, settings.optimizer, 0))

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
