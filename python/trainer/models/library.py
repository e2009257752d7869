"""A diffusers or transformers model, laid out for the engine.

network = LibraryNetwork(blueprint(lambda: AutoModelForCausalLM.from_config(config)))
engine.place(network, network.reader(StoredWeights(folder, TRANSFORMERS_FILE)))
loss = network(lambda model: some_loss(model.model(ids)[0], model.lm_head.weight))
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from accelerate import init_empty_weights
from torch import Tensor, nn

from trainer.io.terminal import log
from trainer.io.weights import StoredWeights
from trainer.models import internals

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")

# Rows of a parameter, by its name in a LibraryNetwork: the model's own name after "model.".
Reader = Callable[[str, slice], Tensor]


def blueprint(build: Callable[[], M]) -> M:
    """Build a model with fp32 meta parameters, and real buffers: no file holds computed ones."""
    with init_empty_weights(include_buffers=False):
        model = build()
    # Each parameter was replaced as it was registered, which undid the ties.
    if callable(tie_weights := getattr(model, "tie_weights", None)):
        tie_weights()
    return model.float()


class LibraryNetwork(nn.Module):
    """Wraps a library's model so that each block is one sharding unit, and the rest another.

    The embedding and the head are therefore in one unit, and may be tied. Weights that are tied
    between two blocks need `blocks` that each hold both of their users.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module] | None = None) -> None:
        super().__init__()
        self.model: Any = model
        self._blocks = list(_unsplittable(model) if blocks is None else blocks)
        # No random generator may hold state, so dropout stays off.
        self.eval()

    def forward(self, operation: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Run `operation(model, ...)`. Weights are whole only there, so fused losses go inside."""
        return operation(self.model, *arguments, **options)

    def blocks(self) -> Sequence[nn.Module]:
        return self._blocks

    def entries(self) -> Sequence[nn.Module]:
        return [self]

    def trained(self) -> dict[str, nn.Parameter]:
        """Return the trainable parameters by the model's own names. Call it after placing."""
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def reader(self, stored: StoredWeights, leftovers: Sequence[str] = ()) -> Reader:
        """Check the files against the model, and load their buffers. Call it before LoRA.

        `leftovers` are patterns of stored tensors that it is known to have no place for.
        """
        sources, used = {}, set()
        for tensor, names in _aliases(self.model):
            found = [key for name in names for key in self._spellings(name) if key in stored.shapes]
            if not found and not tensor.is_meta:
                continue
            stored.expect(found[0] if found else names[0], list(tensor.shape))
            used.update(found)
            for name in names:
                sources[f"model.{name}"] = found[0]
                if not isinstance(tensor, nn.Parameter):
                    owner, _, attribute = name.rpartition(".")
                    # A mask or a bound may be infinite by design.
                    checked = tensor.is_meta or bool(tensor.isfinite().all())
                    value = stored.read(found[0], checked=checked).to(tensor.dtype, copy=True)
                    setattr(self.model.get_submodule(owner), attribute, value)
        _mention_unused(stored, used, [*leftovers, *internals.leftover_patterns(self.model)])
        return lambda name, rows: stored.read(sources[name], rows)

    def _spellings(self, name: str) -> list[str]:
        """List a tensor's possible stored names: a model is saved with its head, or without."""
        prefix = f"{getattr(self.model, 'base_model_prefix', '')}."
        return [name, name.removeprefix(prefix), prefix + name]


def _mention_unused(stored: StoredWeights, used: set[str], leftovers: Sequence[str]) -> None:
    unused = sorted(stored.shapes.keys() - used)
    if unused := [key for key in unused if not any(re.search(p, key) for p in leftovers)]:
        log.warning(
            f"{stored.folder}: the network has no place for {len(unused)} of the stored "
            f"tensors, such as {unused[0]}."
        )


def _unsplittable(model: nn.Module) -> list[nn.Module]:
    classes = internals.block_classes(model)

    def outermost(module: nn.Module) -> list[nn.Module]:
        if type(module).__name__ in classes:
            return [module]
        return [block for child in module.children() for block in outermost(child)]

    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return outermost(model) or list(max(stacks, key=len, default=()))


def _aliases(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """List each tensor with all its names, since a tied one may be stored under any."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor].append(name)
    return list(names.items())
