"""Choose which of PyTorch's attention back ends run, and in what order.

The choice holds for the whole process, as PyTorch's own switches do.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch.nn import attention
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.config.settings import Attention
from trainer.errors import UserError
from trainer.io.terminal import log

_CUDNN, _FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_EFFICIENT, _MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_BACKENDS = {"cudnn": _CUDNN, "efficient": _EFFICIENT, "math": _MATH}
# These take the place of PyTorch's own flash kernels.
_REPLACEMENTS = {"flash3": "FA3", "flash4": "FA4"}

# The math back end is left out, since its scores take 72 GB at video lengths.
_FOR_LONG_SEQUENCES = [_CUDNN, _FLASH, _EFFICIENT]
# cuDNN plans anew for each shape, and any of them may be one that it gets wrong.
_FOR_VARYING_LENGTHS = [_FLASH]
_FOR_ANY_CALL = [_EFFICIENT, _MATH]

_chosen: list[SDPBackend] = []


@contextmanager
def preferring(
    names: Sequence[Attention] | None, device: torch.device, dtype: torch.dtype
) -> Iterator[None]:
    """Make each attention call use the first back end in `names` that supports it."""
    with ExitStack() as undo:
        undo.callback(_chosen.clear)
        for name in names or ():
            if _backend(name) not in _chosen and _MATH not in _chosen:
                try:
                    undo.enter_context(tried(name, device, dtype))
                    _chosen.append(_backend(name))
                except (ImportError, RuntimeError) as error:
                    cause = str(error).partition("\n")[0]
                    log.warning(f"training.attention: {name} does not run here: {cause}")
        if names and not _chosen:
            raise UserError("None of the back ends in training.attention runs here. Add another.")
        if names or device.type == "cuda":
            # The fast ones refuse masks, fp32 and wide heads, which decoders have.
            order = dict.fromkeys([*(_chosen or _FOR_VARYING_LENGTHS), *_FOR_ANY_CALL])
            undo.enter_context(sdpa_kernel(list(order), set_priority=True))
        yield


@contextmanager
def tried(name: Attention, device: torch.device, dtype: torch.dtype) -> Iterator[SDPBackend]:
    """Activate a back end, test it with a small forward and backward pass, and yield it."""
    with ExitStack() as undo:
        if name in _REPLACEMENTS:
            attention.activate_flash_attention_impl(_REPLACEMENTS[name])
            undo.callback(attention.restore_flash_attention_impl)
        states = torch.ones(1, 8, 128, 128, device=device, dtype=dtype, requires_grad=True)
        quiet = warnings.catch_warnings(action="ignore")
        with sdpa_kernel(_backend(name)), torch.enable_grad(), quiet:
            F.scaled_dot_product_attention(states, states, states).sum().backward()
        yield _backend(name)


def long_sequence_order(key_heads: int, length: int, generation: int) -> list[SDPBackend]:
    """Return the back ends for unmasked attention at a steady length, on a GPU generation."""
    order = _chosen or _FOR_LONG_SEQUENCES
    # Here cuDNN is reported to give NaN or wrong values: pytorch issues 196678 and 193893.
    if length % 128 == 64 or (generation >= 10 and key_heads < 8):
        return [backend for backend in order if backend != _CUDNN] or [_FLASH, _EFFICIENT]
    return list(order)


def _backend(name: Attention) -> SDPBackend:
    return _BACKENDS.get(name, _FLASH)
