"""The five loss terms, as sums that the caller divides by the whole step's counts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fusedloss
from trainer.config.settings import Backend
from trainer.models.causal_lm.probe import LogitRule, final_states
from trainer.recipes.science_lm.data import IGNORED, Inputs
from trainer.recipes.science_lm.settings import LossWeights

TERMS = tuple(field.name for field in dataclasses.fields(LossWeights))
# The names in the metrics of what the terms are averaged over.
COUNT_NAMES = {
    "lm_loss": "targets",
    "equation_loss": "equation_targets",
    "domain_loss": "labelled_documents",
    "numerical_loss": "digit_targets",
}


class Heads(nn.Module):
    def __init__(self, width: int, domains: int) -> None:
        super().__init__()
        self.domain = nn.Linear(width, domains, device="meta")
        self.citation = nn.Linear(width, 1, device="meta")


class Objective:
    """An operation for the network, in which alone the heads' weights are whole."""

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
        """One sum for each of TERMS. An empty one stays in the graph, as sharding needs."""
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
        """The Number Token Loss of Zausinger et al. (2025), in its Wasserstein form."""
        chances = self._rule.capped(states @ weight[self._digit_ids].float().T).softmax(-1)
        targets = (labels[:, None] == self._digit_ids).float() @ self._digit_values
        return (chances * (self._digit_values - targets[:, None]).abs()).sum()


def _in_fp32(head: nn.Linear, states: Tensor) -> Tensor:
    return F.linear(states, head.weight.float(), head.bias.float())
