"""Every use of a private name of transformers or diffusers: those that have no public call.

None has a default, so a name that is gone raises an AttributeError, and changes no result.
"""

from collections.abc import Collection
from typing import Any

from torch import nn


def block_classes(model: nn.Module) -> set[str]:
    """Return the class names of a model's repeated layers, which most library models list."""
    parts: list[Any] = [part for part in model.modules() if _is_from_a_library(part)]
    return {name for part in parts for name in part._no_split_modules or ()}


def leftover_patterns(model: Any) -> Collection[str]:
    """Return patterns of the stored tensors that the model is known not to use."""
    return (_is_from_a_library(model) and model._keys_to_ignore_on_load_unexpected) or ()


def is_eager(config: Any) -> bool:
    return config._attn_implementation == "eager"


def initialise(model: Any, part: nn.Module) -> None:
    """Initialise one module. The public `init_weights` would need the whole model in memory."""
    model._init_weights(part)


def _is_from_a_library(module: nn.Module) -> bool:
    return hasattr(module, "save_pretrained")
