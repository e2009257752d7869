"""Run a model up to its output layer, and probe how it behaves, which configs do not say."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainer.errors import UserError
from trainer.models.library import LibraryNetwork
from trainer.models.pretrained import refusing

# Keeps the width a multiple of 8, which fast matmuls need.
_BIAS_COLUMNS = 8
_LENGTH, _SECOND_DOCUMENT, _WATCHED = 8, 3, 5
# Logits small enough that no cap bends them, and so large that any cap stops them.
_TINY, _HUGE = 2.0**-10, 2.0**20
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def final_states(model: Any, input_ids: Tensor, position_ids: Tensor | None) -> Tensor:
    """Return the output layer's inputs [B, L, H], computing only one position's logits.

    transformers starts a new document wherever `position_ids` goes back to zero. Without them,
    each row is one document that is padded on the right.
    """
    captured: list[Tensor] = []

    def capture(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][:, :1].detach()

    positions = {} if position_ids is None else {"position_ids": position_ids}
    with model.get_output_embeddings().register_forward_pre_hook(capture):
        model(input_ids=input_ids, use_cache=False, **positions)
    return captured[0]


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its output layer's z: softcap · tanh(scale · z / softcap)."""

    scale: float = 1.0
    softcap: float | None = None

    def operands(self, model: Any, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return states and a weight whose product is the logits before the cap."""
        head = model.get_output_embeddings()
        weight = head.weight
        if head.bias is not None:
            states = F.pad(states, (0, _BIAS_COLUMNS), value=1.0)
            weight = torch.cat([weight, F.pad(head.bias[:, None], (0, _BIAS_COLUMNS - 1))], dim=1)
        return states if self.scale == 1 else states * self.scale, weight

    def capped(self, logits: Tensor) -> Tensor:
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits


@dataclass(frozen=True)
class Behaviour:
    logits: LogitRule
    #: Whether documents in one row neither see each other nor depend on where they lie.
    packs: bool


def probe(network: LibraryNetwork, device: torch.device, exact: bool, name: object) -> Behaviour:
    """Probe the logits and packing, on every rank. `exact` means that all computing is in fp32."""
    rows = network.model.get_output_embeddings().out_features
    ids = (torch.arange(_LENGTH, device=device)[None] * 7 + 11) % rows
    with refusing(f"{name} cannot be trained here"):
        logits = _logit_rule(network, ids)
        is_causal = not _influence(network, ids, None)[_WATCHED + 1 :].any()
        packs = _packs(network, ids, 1e-3 if exact else 0.1)
    if not is_causal:
        raise UserError(f"{name} is not causal: its tokens see later ones.")
    if logits is None:
        raise UserError(
            f"{name} does more to its logits than add a bias, scale and soft-cap them, "
            "which the fused loss cannot follow."
        )
    return Behaviour(logits, packs)


@torch.no_grad()
def _logit_rule(network: LibraryNetwork, ids: Tensor) -> LogitRule | None:
    """Infer the scale and soft cap, by replacing the output layer's values with known ones."""
    head = network.model.get_output_embeddings()
    given = torch.linspace(-60, 60, head.out_features, device=ids.device).repeat(1, 3, 1)
    given[:, 0], given[:, 1] = _TINY, _HUGE
    with head.register_forward_hook(lambda *_: given.clone()):
        logits = network(lambda model: model(input_ids=ids[:, :3], use_cache=False).logits).float()
    if logits.shape != given.shape:
        return None
    scale, largest = _rounded(logits[0, 0, 0] / _TINY), _rounded(logits[0, 1, 0])
    rule = LogitRule(scale, largest if largest < scale * _HUGE / 2 else None)
    return rule if torch.allclose(logits, rule.capped(scale * given), 1e-4, 1e-6) else None


def _rounded(value: Tensor) -> float:
    return float(f"{value.item():.6g}")


def _packs(network: LibraryNetwork, ids: Tensor, tolerance: float) -> bool:
    model = network.model
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    # A recurrent layer may start at zero, and carry state across only once it has trained.
    if kinds - _ATTENTION_LAYERS:
        return False
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    counts = (_SECOND_DOCUMENT, _LENGTH - _SECOND_DOCUMENT)
    positions = torch.cat([torch.arange(count, device=ids.device) for count in counts])[None]
    influence = _influence(network, ids, positions)
    if influence[:_SECOND_DOCUMENT].any() or influence[_WATCHED + 1 :].any():
        return False
    with torch.no_grad():
        states = network(final_states, ids, positions).float().roll(-_SECOND_DOCUMENT, 1)
        swapped = network(final_states, *(t.roll(-_SECOND_DOCUMENT, 1) for t in (ids, positions)))
    return bool((states - swapped).norm() <= tolerance * states.norm())


def _influence(network: LibraryNetwork, ids: Tensor, positions: Tensor | None) -> Tensor:
    """Return which tokens the watched one depends on: the others' gradients are exactly zero."""
    nudges: list[Tensor] = []

    def nudge(_: nn.Module, __: Any, embedded: Tensor) -> Tensor:
        nudges.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + nudges[-1]

    with torch.enable_grad(), network.model.get_input_embeddings().register_forward_hook(nudge):
        watched = network(final_states, ids, positions)[0, _WATCHED].float()
        blend = (watched * torch.linspace(-1, 1, len(watched), device=ids.device)).mean()
        # Not of the weights too, whose gradients would double what an evaluation needs.
        [gradient] = torch.autograd.grad(blend, nudges[0])
    return gradient.reshape(_LENGTH, -1).nan_to_num().any(-1)
