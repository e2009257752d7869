"""The sizes of a step, for `plan`."""

from trainer.compute.placement import COMPUTE_DTYPES
from trainer.engine.plan import Cluster, Workload, more_rounds, network_size
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.diffusion_gemma.adapter import add_adapter
from trainer.models.diffusion_gemma.checkpoint import Pretrained, outline, text_config
from trainer.models.diffusion_gemma.footprint import PUBLISHED_CONFIGS, Footprint
from trainer.recipes.text_diffusion.settings import TextDiffusionSettings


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
