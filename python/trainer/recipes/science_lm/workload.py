"""The sizes of a step, for `plan` and for the meter."""

from collections.abc import Sequence

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Workload, more_rounds, network_size
from trainer.models.internals import is_eager
from trainer.recipes.science_lm import networks
from trainer.recipes.science_lm.networks import ScienceNetwork
from trainer.recipes.science_lm.settings import ScienceSettings

_FP32 = 4


class Footprint:
    """For dense blocks like Llama's. Of a mixture of experts it counts every expert."""

    def __init__(self, network: ScienceNetwork) -> None:
        config = network.model.config.get_text_config()
        self._head = head = network.model.get_output_embeddings().weight
        parameters = [head, *(p for block in network.blocks() for p in block.parameters())]
        # Every weight costs a forward and a backward product, and one more if it trains.
        products = sum(p.numel() * (2 + p.requires_grad) for p in parameters)
        products += 2 * sum(layer.count for layer in network.quantized.values())
        self._flops_a_token = 2 * products
        self._layers, self._width = len(network.blocks()), head.shape[1]
        inner = getattr(config, "intermediate_size", None)
        self._inner = inner if isinstance(inner, int) else 4 * self._width
        self._score_heads = getattr(config, "num_attention_heads", 0) if is_eager(config) else 0

    def flops(self, lengths: Sequence[int]) -> int:
        attention = 6 * self._layers * self._width * sum(length**2 for length in lengths)
        return self._flops_a_token * sum(lengths) + attention

    def activation_bytes(self, rows: int, length: int, itemsize: int, checkpointing: bool) -> int:
        attention = length * (itemsize + 3 * _FP32 * self._score_heads)
        block = _FP32 * 4 * self._width + itemsize * (9 * self._width + 4 * self._inner) + attention
        kept = _FP32 * self._width * self._layers + block if checkpointing else block * self._layers
        # The block in its backward pass has gradients of about half its size.
        return rows * length * (kept + block // 2)

    def head_gradient_bytes(self) -> int:
        """Those of the prose and of the equations, until the backward pass adds them."""
        return 2 * _FP32 * self._head.numel() * self._head.requires_grad


def make_workload(settings: ScienceSettings) -> Workload:
    training, rows = settings.training, settings.science_lm.batch_size_per_gpu
    network = ScienceNetwork(networks.ScienceModel(settings).origin.outline(), settings)
    length = networks.sequence_length(settings, network.model)
    network.adapt(settings.model)
    footprint, rounds = Footprint(network), training.gradient_accumulation_steps
    itemsize = COMPUTE_DTYPES[training.mixed_precision].itemsize
    transient = {
        "quantised weights": sum(layer.bytes for layer in network.quantized.values()),
        "activations": footprint.activation_bytes(
            rows, length, itemsize, bool(training.activation_checkpointing)
        ),
        "output layer's gradients": footprint.head_gradient_bytes(),
    }
    size = network_size(networks.LEARNER, network, settings.optimizer, training.ema_decay > 0)
    quantized = sum(layer.count for layer in network.quantized.values())
    return Workload(
        networks=[size],
        transient={name: size for name, size in transient.items() if size},
        forward_passes=rounds * rows,
        backward_passes=rounds * rows,
        flops=rounds * footprint.flops([length] * rows),
        savings={} if rows % 2 else more_rounds(settings, 2, "science_lm.batch_size_per_gpu"),
        export=_FP32 * (size.trained + size.frozen + quantized),
        keeps_best=settings.evaluation.has_data and settings.evaluation.every > 0,
        can_keep_attention=not training.compile,
    )
