"""What a back end computes for each row of a chunk of logits.

A back end leaves `logits` as they are, unless `gradient` is the same tensor. It writes the row's
gradient times `gain` to `gradient`, unless that is None.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Divergence(NamedTuple):
    """forward_weight · KL(p ‖ q) + reverse_weight · KL(q ‖ p), for a teacher p and a student q.

    Its gradient g is taken in logits / temperature. A bridge reports ½‖g‖² as its value.
    """

    temperature: float
    forward_weight: float
    reverse_weight: float
    bridge: bool = False


class CrossEntropy(NamedTuple):
    label_smoothing: float
    softcap: float | None


class Jump(NamedTuple):
    """See `metric_jump`. A row is −d plus a constant, and comes with its (code, goal) pair."""

    beta: float
    beta_step: float
    corrected: bool = False


class RowOperations(Protocol):
    def divergence(
        self,
        logits: Tensor,
        teacher: Tensor,
        loss: Divergence,
        gradient: Tensor | None,
        gain: float,
    ) -> Tensor: ...

    def cross_entropy(
        self,
        logits: Tensor,
        labels: Tensor,
        loss: CrossEntropy,
        gradient: Tensor | None,
        gain: float,
    ) -> Tensor: ...

    def sample(
        self, logits: Tensor, temperature: float, token_keys: Tensor, counter_keys: Tensor
    ) -> Tensor: ...

    def jump(self, nearness: Tensor, pairs: Tensor, uniform: Tensor, step: Jump) -> Tensor: ...
