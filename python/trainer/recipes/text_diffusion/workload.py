"""The work and memory of a step, for `plan` and for the meter."""

from typing import Any

import torch

from fusedloss import logits_bytes
from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.checkpoint import Pretrained, outline, text_config
from trainer.models.diffusion_gemma.family import add_adapter
from trainer.models.diffusion_gemma.sampler import CHUNK_LOGITS
from trainer.models.library import LibraryNetwork
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings

_FP32 = 4

# So that `plan` needs no download. Sizes that are left out are transformers' defaults.
PUBLISHED_CONFIGS: dict[str, dict[str, Any]] = {
    "google/diffusiongemma-26B-A4B-it": {
        "text_config": {
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_hidden_layers": 30,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "sliding_window": 1024,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        }
    }
}


class Footprint:
    def __init__(self, network: LibraryNetwork) -> None:
        model = network.model
        self._config = config = model.text_config
        self._table, self._trains_all = model.table.numel(), model.table.requires_grad
        used = config.top_k_experts / config.num_experts
        self._active = sum(
            parameter.numel() * (used if ".experts." in name else 1)
            for name, parameter in model.layers.named_parameters()
        )
        self._queries = [layer.self_attn.q_proj.out_features for layer in model.layers]
        self._keys = [layer.self_attn.k_proj.out_features for layer in model.layers]

    def flops(self, length: int, canvas: int, first_pass: bool) -> float:
        """Count one example's training FLOPs. `length` covers its prompt and clean canvases."""

        def forward(tokens: int, keys: int) -> float:
            return 2 * tokens * (self._active + self._table + 2 * keys * sum(self._queries))

        decoder = forward(canvas, length + canvas)
        # The backward pass is one more product for each input, and one for each trained weight.
        scored = (forward(length, length) + decoder) * (2 + self._trains_all)
        return scored + first_pass * (decoder + 2 * canvas * self._table)

    def activation_bytes(self, length: int, canvas: int, itemsize: int, checkpointing: bool) -> int:
        """Estimate one example's activations. Norms and the residual stream stay in fp32."""
        config, keys = self._config, length + canvas
        width, routes = config.hidden_size, config.top_k_experts

        def layer(queries: int, key_width: int) -> int:
            norms = _FP32 * (12 * width + 2 * queries + 4 * key_width)
            experts = routes * (2 * width + 4 * config.moe_intermediate_size)
            dense = 4 * width + 3 * queries + 4 * config.intermediate_size
            # Keys and values are repeated for each query head, and the masks become additive.
            attended = 2 * queries * (length + keys) + length * length + canvas * keys
            return keys * (norms + itemsize * (experts + dense)) + itemsize * attended

        layers = list(map(layer, self._queries, self._keys))
        inputs = _FP32 * keys * width * len(layers) + itemsize * 2 * length * sum(self._keys)
        # The layer in its backward pass has gradients of about half its size.
        return inputs + (max(layers) if checkpointing else sum(layers)) + max(layers) // 2

    def head_bytes(self, tokens: int, dtype: torch.dtype, device: str) -> int:
        """Estimate a chunk of logits, and the two losses' fp32 gradients of a trained table."""
        vocabulary, width = self._config.vocab_size, self._config.hidden_size
        loss = logits_bytes(tokens, vocabulary, width, dtype=dtype, device=device)
        belief = _FP32 * min(3 * CHUNK_LOGITS, tokens * vocabulary)
        return max(loss, belief) + 2 * _FP32 * self._table * self._trains_all


def make_workload(settings: TextDiffusionSettings, cluster: Cluster) -> Workload:
    objective, training = settings.text_diffusion, settings.training
    if published := PUBLISHED_CONFIGS.get(objective.model):
        network = outline(text_config(published))
    else:
        network = Pretrained(objective.model).outline()
    if objective.lora_rank:
        add_adapter(network, objective)
    footprint, rounds = Footprint(network), training.gradient_accumulation_steps
    size = _micro_batch(settings, cluster.gpus)
    length, canvas = objective.prompt_length + objective.response_length, objective.canvas_length
    dtype = COMPUTE_DTYPES[training.mixed_precision]
    first_pass = objective.self_conditioning > 0
    kept = footprint.activation_bytes(
        length, canvas, dtype.itemsize, bool(training.activation_checkpointing)
    )
    weights = network_size("model", network, settings.optimizer, training.ema_decay > 0)
    return Workload(
        networks=[weights],
        transient={
            "activations": size * kept,
            "losses": footprint.head_bytes(size * length, dtype, cluster.device),
        },
        forward_passes=rounds * size * (2 + first_pass),
        backward_passes=rounds * size * 2,
        flops=rounds * size * footprint.flops(length, canvas, first_pass),
        savings=more_rounds(settings, size),
        # An export keeps the stored type, which is usually that of training.
        export=dtype.itemsize * (weights.trained + weights.frozen),
    )


def _micro_batch(settings: TextDiffusionSettings, gpus: int) -> int:
    """Return the micro-batch, rounded up where a run would refuse: plans try many GPU counts."""
    try:
        return settings.micro_batch(gpus)
    except UserError as error:
        log.warning(f"{error} The plan is for that.")
        parts = gpus * settings.training.gradient_accumulation_steps
        return -(-settings.global_batch(gpus) // parts)
