"""Time and peak memory of a case's peers, taking turns so that they meet the same conditions."""

import ctypes
import gc
import math
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from workloads import Case, build

# Without a GPU's catchable out-of-memory error, peers that hold whole logits must be left out.
_EAGER_BYTES_PER_LOGIT = 40
_ALWAYS_RUN = ("fusedloss", "matmuls")
_MIN_ROUNDS, _MAX_ROUNDS = 3, 40
# If even the fastest peer takes this long, warming up is negligible and one round will do.
_LONG_SECONDS = 20


@dataclass
class Result:
    """One entry a round; the first includes any compilation."""

    seconds: list[float] = field(default_factory=list)
    extra_bytes: list[int] = field(default_factory=list)  # beyond inputs and gradients
    loss: float | None = None
    skipped: str | None = None


def measure(
    case: Case, device: torch.device, peers: list[str] | None, seconds: float
) -> dict[str, Result]:
    """Run rounds of every peer for about `seconds` after the first round."""
    torch.compiler.reset()
    with device:
        workload = build(case, torch.bfloat16 if device.type == "cuda" else torch.float32)
    results = {name: Result() for name in workload.peers if peers is None or name in peers}
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if device.type == "cpu" and case.tokens * case.vocabulary * _EAGER_BYTES_PER_LOGIT > memory / 2:
        for name in results.keys() - _ALWAYS_RUN:
            results[name].skipped = "not run at this size"
    deadline = math.inf
    for number in range(1, _MAX_ROUNDS + 1):
        for name, result in results.items():
            try:
                if result.skipped is None:
                    _run(workload.peers[name], workload.trained, device, result)
            except torch.OutOfMemoryError:
                result.skipped = "out of memory"
            except Exception as error:
                if name in _ALWAYS_RUN:
                    raise
                traceback.print_exc()
                result.skipped = f"failed with {type(error).__name__}"
        fastest = min((min(r.seconds) for r in results.values() if r.seconds), default=math.inf)
        if (time.monotonic() > deadline and number >= _MIN_ROUNDS) or fastest > _LONG_SECONDS:
            break
        deadline = min(deadline, time.monotonic() + seconds)
    _check_agreement(case, results, device)
    return results


def _run(
    peer: Callable[[], Tensor | None],
    trained: tuple[Tensor, ...],
    device: torch.device,
    result: Result,
) -> None:
    gc.collect()
    before = _reset_peak(device)
    start = time.perf_counter()
    output = peer()
    loss = output if trained else None
    if loss is not None:
        torch.autograd.grad(loss, trained)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    result.seconds.append(time.perf_counter() - start)
    result.loss = None if loss is None else loss.item()
    if before is not None:
        gradients = sum(tensor.nbytes for tensor in trained)
        result.extra_bytes.append(max(_peak(device) - before - gradients, 0))


def _check_agreement(case: Case, results: dict[str, Result], device: torch.device) -> None:
    losses = {name: result.loss for name, result in results.items() if result.loss is not None}
    tolerance = 1e-3
    if device.type == "cuda":
        # Some peers take their softmax in bf16, which a small KL does not survive.
        losses = {name: losses[name] for name in ("fusedloss", "eager") if name in losses}
        tolerance = 0.1
    first = next(iter(losses.values()), 0.0)
    if not all(math.isclose(loss, first, rel_tol=tolerance) for loss in losses.values()):
        raise RuntimeError(f"{case}: the peers' losses differ: {losses}")


def _reset_peak(device: torch.device) -> int | None:
    """Return the bytes in use, or None where the peak cannot be measured."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        # Freed memory that malloc keeps would hide the next peer's use of it.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        return None
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
