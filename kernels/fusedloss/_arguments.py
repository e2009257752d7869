"""Checks of what callers pass. None reads a tensor's values, so none waits for the device."""

import math
import warnings

import torch
from torch import Tensor

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, Tensor):
        hint = "; pass its .weight" if isinstance(value, torch.nn.Module) else ""
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}{hint}")
    if type(value).__name__ == "DTensor":  # By name, since not every build has torch.distributed.
        raise TypeError(
            f"{name} is a DTensor. With FSDP2, call the loss inside the forward of the module that "
            f"owns the head, where its weight is whole; otherwise pass {name}.full_tensor()"
        )
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the other inputs are on {device}")


def check_floats(name: str, value: Tensor, device: torch.device | None = None) -> None:
    check_tensor(name, value, device)
    if value.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value.dtype}")


def check_labels(
    labels: Tensor, shape: tuple[int, ...], device: torch.device, name: str = "labels"
) -> None:
    check_tensor(name, labels, device)
    if labels.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be integers, not {labels.dtype}")
    if labels.shape != shape:
        raise ValueError(f"{name} has shape {list(labels.shape)}; expected {list(shape)}")


def check_number(name: str, value: object, expected: str = "a number") -> None:
    if value is None or isinstance(value, (str, list, tuple)):
        raise TypeError(f"{name} must be {expected}, not {value!r}")


def check_finite(name: str, value: float, expected: str = "a number") -> None:
    check_number(name, value, expected)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")


def check_positive(name: str, value: float) -> None:
    if isinstance(value, Tensor):
        raise TypeError(f"{name} must be a number, not a tensor; it gets no gradient")
    check_number(name, value)
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def check_rows(
    name: str,
    rows: Tensor,
    uncond_name: str,
    uncond: Tensor | None,
    like: Tensor | None = None,
) -> None:
    """Check a network's hidden states or logits, whose tokens and device are those of `like`."""
    check_floats(name, rows, None if like is None else like.device)
    if rows.ndim not in (2, 3) or rows.shape[-1] == 0:
        raise ValueError(
            f"{name} has shape {list(rows.shape)}; expected [tokens, width] or "
            "[batch, tokens, width], with a width of at least 1"
        )
    if like is not None and rows.shape[:-1] != like.shape[:-1]:
        raise ValueError(
            f"{name} has tokens of shape {list(rows.shape[:-1])}, "
            f"but the student's have shape {list(like.shape[:-1])}"
        )
    if uncond is not None:
        check_floats(uncond_name, uncond, rows.device)
        if uncond.shape != rows.shape:
            raise ValueError(
                f"{uncond_name} has shape {list(uncond.shape)}, "
                f"but {name} has shape {list(rows.shape)}"
            )


def check_head(
    prefix: str,
    hidden: Tensor,
    weight: Tensor,
    uncond: Tensor | None = None,
    student: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Check one network, and that it shares the tokens and vocabulary of `student`."""
    like = None if student is None else student[0]
    check_rows(f"{prefix}hidden", hidden, f"{prefix}uncond", uncond, like)
    check_floats(f"{prefix}weight", weight, hidden.device)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(
            f"{prefix}weight has shape {list(weight.shape)}; expected "
            f"[vocabulary, {hidden.shape[-1]}] to match the width of {prefix}hidden. Pass the "
            "hidden states first, and then the head's weight as nn.Linear stores it"
        )
    if student is not None:
        check_vocabulary(f"{prefix}weight", weight.shape[0], student[1].shape[0])


def check_vocabulary(name: str, size: int, student_size: int) -> None:
    if size != student_size:
        raise ValueError(f"{name} has a vocabulary of {size}, but the student's is {student_size}")


def check_guided(name: str, scale: float | Tensor, **unconds: Tensor | None) -> None:
    """Warn of a scale that nothing would use. A tensor's values cannot be read, so it passes."""
    if not isinstance(scale, Tensor) and scale != 1 and all(u is None for u in unconds.values()):
        warnings.warn(f"{name}={scale} has no effect without {' or '.join(unconds)}", stacklevel=3)


def sample_scale(name: str, scale: float | Tensor, rows: Tensor) -> float | Tensor:
    """Return a guidance scale that broadcasts against `rows`."""
    if not isinstance(scale, Tensor):
        check_finite(name, scale, "a number, or a tensor with one for each sample")
        return float(scale)
    check_tensor(name, scale, rows.device if scale.ndim else None)
    if scale.shape not in ((), (1,), rows.shape[:1]):
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; expected a number or [{rows.shape[0]}], "
            "one for each sample"
        )
    return scale.reshape(-1, *[1] * (rows.ndim - 1)) if scale.ndim else scale


def token_weights(token_weight: Tensor | None, rows: Tensor) -> Tensor | None:
    """Return one weight for each token of `rows`, flattened."""
    if token_weight is None:
        return None
    check_tensor("token_weight", token_weight, rows.device)
    check_constant("token_weight", token_weight)
    tokens = rows.shape[:-1]
    sizes = zip(reversed(token_weight.shape), reversed(tokens), strict=False)
    if token_weight.ndim > len(tokens) or any(given != 1 and given != n for given, n in sizes):
        raise ValueError(
            f"token_weight has shape {list(token_weight.shape)}, which does not broadcast to the "
            f"tokens' {list(tokens)}; write one weight per sample as [batch, 1]"
        )
    return token_weight.to(wide_dtype(rows)).expand(tokens).flatten()


def check_constant(name: str, value: Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient from this operation; pass {name}.detach()")


def wide_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype of logits, sums and losses."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
