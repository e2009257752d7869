"""The sizes of a step, for `plan` and for the meter."""

from collections.abc import Sequence

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.models.library import LibraryNetwork
from trainer.models.omnivoice.family import OmniVoiceModel
from trainer.recipes.tts.settings import TTSSettings

_FP32 = 4
# A clip of 16 seconds with its text.
_USUAL_LENGTH = 450


class Footprint:
    def __init__(self, network: LibraryNetwork) -> None:
        model, config = network.model, network.model.llm.config
        parameters = [p for block in network.blocks() for p in block.parameters()]
        # Every weight costs a forward and a backward product, and one more if it trains.
        self._flops_a_token = 2 * sum(p.numel() * (2 + p.requires_grad) for p in parameters)
        self._layers, self._width = len(network.blocks()), config.hidden_size
        self._queries = config.num_attention_heads * model.head_width
        self._inner = getattr(config, "intermediate_size", None) or 4 * self._width
        self._audio = model.audio

    def flops(self, document_lengths: Sequence[int], labels: int) -> int:
        attention = 12 * self._layers * self._queries * sum(n * n for n in document_lengths)
        head = 6 * labels * self._width * self._audio.audio_vocab_size
        return self._flops_a_token * sum(document_lengths) + attention + head

    def activation_bytes(self, tokens: int, itemsize: int, checkpointing: bool) -> int:
        """Estimate for blocks like Qwen3's: norms keep fp32, and the rest the compute type."""
        norms = _FP32 * (4 * self._width + 3 * self._queries)
        block = norms + itemsize * (5 * self._width + 4 * self._queries + 4 * self._inner)
        kept = _FP32 * self._width * self._layers + block if checkpointing else block * self._layers
        # The block in its backward pass has gradients of about half its size.
        return tokens * (kept + block // 2)


def make_workload(settings: TTSSettings, cluster: Cluster, model: OmniVoiceModel) -> Workload:
    training, tokens = settings.training, settings.batching.batch_tokens_per_gpu
    model.add_adapter(network := model.origin.outline())
    footprint, rounds = Footprint(network), training.gradient_accumulation_steps
    itemsize = COMPUTE_DTYPES[training.mixed_precision].itemsize
    documents = max(1, tokens // _USUAL_LENGTH)
    cells = tokens * network.model.audio.num_audio_codebook
    tries_flex = settings.tts.attention in ("auto", "flex_attention") and cluster.device == "cuda"
    uses_flex = tries_flex and settings.batching.mode == "packed"
    kept = footprint.activation_bytes(tokens, itemsize, bool(training.activation_checkpointing))
    return Workload(
        networks=[network_size("model", network, settings.optimizer, training.ema_decay > 0)],
        transient={"activations": kept},
        forward_passes=rounds,
        backward_passes=rounds,
        flops=rounds * footprint.flops([tokens // documents] * documents, cells),
        savings=more_rounds(settings, 2, "batching.batch_tokens_per_gpu") if tokens >= 4096 else {},
        keeps_best=settings.evaluation.every > 0,
        can_keep_attention=not (uses_flex or training.compile),
    )
