"""A causal language model with two heads beside it: its five loss terms, and a step's cost."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fusedloss
from trainer.compute.placement import COMPUTE_DTYPES, Place, release_gathered
from trainer.compute.world import World
from trainer.config.settings import Backend
from trainer.engine.plan import Workload, more_rounds, network_size
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.terminal import log
from trainer.io.weights import write_safetensors
from trainer.models.causal_lm.family import CausalLM, CausalNetwork, position_limit
from trainer.models.causal_lm.probe import Behaviour, LogitRule, final_states, probe
from trainer.models.internals import is_eager
from trainer.recipes.science_lm.data import IGNORED, Inputs
from trainer.recipes.science_lm.settings import LossWeights, ScienceSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "model"
_USUAL_LENGTH = 2048
TERMS = tuple(field.name for field in dataclasses.fields(LossWeights))
# The names in the metrics of what the terms are averaged over.
COUNT_NAMES = {
    "lm_loss": "targets",
    "equation_loss": "equation_targets",
    "domain_loss": "labelled_documents",
    "numerical_loss": "digit_targets",
}
_FP32 = 4


class Heads(nn.Module):
    def __init__(self, width: int, domains: int) -> None:
        super().__init__()
        self.domain = nn.Linear(width, domains, device="meta")
        self.citation = nn.Linear(width, 1, device="meta")


class ScienceNetwork(CausalNetwork):
    """Holds the heads beside the model, which therefore stays an ordinary causal LM."""

    def __init__(self, model: Any, settings: ScienceSettings) -> None:
        super().__init__(model)
        width, weights = model.get_output_embeddings().in_features, settings.loss_weights
        self.heads = Heads(width, len(settings.science_lm.domains))
        self.heads.domain.requires_grad_(weights.domain_loss > 0)
        self.heads.citation.requires_grad_(weights.citation_loss > 0)


class ScienceModel(CausalLM):
    def __init__(self, run: ScienceSettings, trained: Checkpoint | None = None) -> None:
        super().__init__(run.model, run.sampler, run.training, run.training.seed, trained)
        self._run = run

    def with_heads(self, place: Place, device: torch.device) -> ScienceNetwork:
        return self.place(place, device, ScienceNetwork(self.origin.outline(), self._run))

    def export(self, folder: Path) -> None:
        """Write the heads too, in a subfolder. One that never trained is all zeros."""
        super().export(folder)
        heads = ScienceNetwork(self.origin.outline(), self._run).heads.state_dict()
        weights = {name: torch.zeros(weight.shape) for name, weight in heads.items()}
        if saved := self.trained:
            weights |= {n: saved.read(f"heads.{n}") for n in heads if f"heads.{n}" in saved.names()}
        write_json(
            folder / "heads/config.json", {"version": 1, "domains": self._run.science_lm.domains}
        )
        write_safetensors(folder / "heads/heads.safetensors", weights)


def sequence_length(settings: ScienceSettings, model: Any) -> int:
    asked, limit = settings.science_lm.sequence_length, position_limit(model)
    if not asked:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    if limit and asked > limit:
        problem = f"sequence_length={asked} is beyond the model's {limit:,} positions"
        if not getattr(model.config.get_text_config(), "rope_parameters", None):
            raise UserError(f"{problem}.")
        log.warning(f"{problem}, so its rotary embedding extrapolates.")
    return asked


def behaviour_of(network: ScienceNetwork, settings: ScienceSettings, world: World) -> Behaviour:
    in_fp32 = COMPUTE_DTYPES[settings.training.mixed_precision] == torch.float32
    exact = in_fp32 and not (settings.model.quantization or settings.training.allow_tf32)
    found = probe(network, world.device, exact, settings.model.name_or_path)
    # Or the network's parameters would be the gathered copies, which no learner may hold.
    release_gathered(network)
    # Ranks must plan the same batches, even if their devices round differently.
    return dataclasses.replace(found, packs=all(world.gather(found.packs)))


class Objective:
    """Computes the loss terms. Run it inside the network, where the heads' weights are whole."""

    def __init__(
        self,
        heads: Heads,
        rule: LogitRule,
        digits: Mapping[int, int],
        backend: Backend,
        device: torch.device,
    ) -> None:
        self._heads, self._rule, self._backend = heads, rule, backend
        self._digit_ids = torch.tensor(list(digits), dtype=torch.int64, device=device)
        self._digit_values = torch.tensor(list(digits.values()), dtype=torch.float32, device=device)

    def __call__(self, model: Any, inputs: Inputs) -> Tensor:
        """Return a sum for each of TERMS. An empty one stays in the graph, as sharding needs."""
        states = final_states(model, inputs.input_ids, inputs.position_ids).flatten(0, 1)
        scaled, weight = self._rule.operands(model, states)
        labels, in_equation = inputs.labels.flatten(), inputs.in_equation.flatten()
        # Only labelled tokens get logits, so the two calls share the work of one.
        prose, equations = (
            fusedloss.cross_entropy(
                scaled,
                weight,
                labels.masked_fill(left_out, IGNORED),
                softcap=self._rule.softcap,
                reduction="sum",
                backend=self._backend,
            )
            for left_out in (in_equation, ~in_equation)
        )
        with torch.autocast(states.device.type, enabled=False):
            states, digits = states.float(), inputs.digit_positions
            domain, citation = self._domain(states, inputs), self._citation(states, inputs)
            numerical = self._numerical(scaled[digits].float(), weight, labels[digits])
        return torch.stack([prose + equations, equations, domain, citation, numerical])

    def _domain(self, states: Tensor, inputs: Inputs) -> Tensor:
        # The head is linear, so the mean of its outputs is its output for the mean state.
        scores = _in_fp32(self._heads.domain, states)
        starts, stops = inputs.domain_ranges[:, :1], inputs.domain_ranges[:, 1:]
        positions = torch.arange(len(states), device=states.device)
        members = (starts <= positions) & (positions < stops)
        means = members.float() @ scores / (stops - starts)
        return F.cross_entropy(means, inputs.domains, reduction="sum")

    def _citation(self, states: Tensor, inputs: Inputs) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            _in_fp32(self._heads.citation, states).flatten(),
            inputs.in_citation.flatten().float(),
            weight=(inputs.labels.flatten() != IGNORED).float(),
            reduction="sum",
        )

    def _numerical(self, states: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        """Return the Number Token Loss of Zausinger et al. (2025), in its Wasserstein form."""
        chances = self._rule.capped(states @ weight[self._digit_ids].float().T).softmax(-1)
        targets = (labels[:, None] == self._digit_ids).float() @ self._digit_values
        return (chances * (self._digit_values - targets[:, None]).abs()).sum()


def _in_fp32(head: nn.Linear, states: Tensor) -> Tensor:
    return F.linear(states, head.weight.float(), head.bias.float())


class Footprint:
    """Estimates work and memory for dense blocks like Llama's. It counts every expert."""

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
        """Return the bytes of the prose's and the equations' gradients, before they are added."""
        return 2 * _FP32 * self._head.numel() * self._head.requires_grad


def make_workload(settings: ScienceSettings) -> Workload:
    training, rows = settings.training, settings.science_lm.batch_size_per_gpu
    network = ScienceNetwork(ScienceModel(settings).origin.outline(), settings)
    length = sequence_length(settings, network.model)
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
    size = network_size(LEARNER, network, settings.optimizer, training.ema_decay > 0)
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
