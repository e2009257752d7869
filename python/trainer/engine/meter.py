"""What a step measured. Tensors stay on the device unless the step is logged."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import torch

from trainer.compute.hardware import peak_flops
from trainer.compute.world import World


class Meter:
    def __init__(self, world: World, dtype: torch.dtype) -> None:
        self._world, self._dtype = world, dtype
        self._values: dict[str, list[torch.Tensor | float]] = defaultdict(list)
        self._settled: dict[str, float] = {}
        self._waiting: list[tuple[torch.Tensor, Callable[[float], None]]] = []
        self._passes = 0
        self.start_window()

    def record(self, name: str, value: torch.Tensor | float) -> None:
        """The log gets the mean over this step's calls and over the ranks."""
        self._values[name].append(value.detach() if isinstance(value, torch.Tensor) else value)

    def set(self, name: str, value: float) -> None:
        """A value that is the same on every rank."""
        self._settled[name] = value

    def later(self, value: torch.Tensor, use: Callable[[float], None]) -> None:
        """Hand over a value at the next log or save. Reading it now would wait for the device."""
        self._waiting.append((value, use))

    def settle(self) -> None:
        while self._waiting:
            value, use = self._waiting.pop(0)
            use(float(value))

    def count(
        self, *, tokens: int = 0, passes: int = 0, flops: float = 0, data_wait: float = 0
    ) -> None:
        """This rank's work. FLOPs leave out recomputation, as model FLOP utilisation does."""
        self._tokens += tokens
        self._passes += passes
        self._flops += flops
        self._data_wait += data_wait

    def start_step(self) -> None:
        self._values.clear()
        self._settled.clear()
        self._passes = 0
        self._steps += 1

    def start_window(self) -> None:
        self._started = time.perf_counter()
        self._steps = self._tokens = 0
        self._flops = self._data_wait = 0.0

    def read(self) -> dict[str, float]:
        """This step's values, and the speeds since the last reading. Every rank must call it."""
        self.settle()
        means = {name: sum(map(float, seen)) / len(seen) for name, seen in self._values.items()}
        seconds = time.perf_counter() - self._started
        means["mfu"] = self._flops / seconds / peak_flops(self._world.device, self._dtype)
        mine = (means, self._tokens, self._data_wait, _memory_use(self._world.device))
        all_means, tokens, waits, memories = zip(*self._world.gather(mine), strict=True)
        reading = {name: sum(rank[name] for rank in all_means) / len(all_means) for name in means}
        reading |= self._settled | {
            "backbone_passes": self._passes,
            "tokens_per_second": sum(tokens) / seconds,
            "step_seconds": seconds / self._steps,
            "data_wait_seconds": max(waits) / self._steps,
            **{name: max(rank[name] for rank in memories) for name in memories[0]},
        }
        self.start_window()
        return reading


def _memory_use(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return {"peak_memory_gib": resident / 2**30}
    allocator = torch.cuda.memory_stats(device)
    return {
        "peak_memory_gib": allocator["allocated_bytes.all.peak"] / 2**30,
        "reserved_memory_gib": allocator["reserved_bytes.all.peak"] / 2**30,
        "allocator_retries": allocator["num_alloc_retries"],
    }
