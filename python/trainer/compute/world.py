"""Choose this process's device, and communicate with the other ranks."""

import atexit
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import tokenstream
from trainer.compute.gpus import gpu_called
from trainer.config.settings import ScoringSettings
from trainer.errors import UserError
from trainer.io.terminal import log

T = TypeVar("T")
_ON_EVERY_RANK = "on_every_rank"
# The oldest NVIDIA driver that runs each major version of CUDA.
_DRIVER_FOR_CUDA = {"12": 525, "13": 580}
_REMEDY = (
    "To install a torch that fits this machine, run\n"
    "    pip install uv && uv pip install --reinstall-package torch --torch-backend=auto torch"
)


@dataclass(frozen=True)
class World:
    """This process's rank and device, and the collectives among all ranks."""

    rank: int = 0
    size: int = 1
    ranks_per_node: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    group: dist.ProcessGroup | None = None
    # Meshes by the size of a shard group. Stages reuse them, since NCCL's groups hold memory.
    meshes: dict[int, DeviceMesh] = field(default_factory=dict, compare=False)

    @classmethod
    def from_environment(cls, device: str = "auto", option: str = "--device ") -> "World":
        """Read the launcher's variables, without connecting. Errors suggest `option` + "cpu"."""
        size = int(os.environ.get("WORLD_SIZE", 1))
        if device == "mps" and size > 1:
            raise UserError(f"The mps device takes one process, not {size}. Leave out --gpus.")
        try:
            own = _pick_device(device, int(os.environ.get("LOCAL_RANK", 0)))
        except UserError as error:
            raise UserError(f"{error}\nTo run on the CPU instead, give {option}cpu.") from None
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            size=size,
            ranks_per_node=int(os.environ.get("LOCAL_WORLD_SIZE", size)),
            device=own,
        )

    @classmethod
    def for_run(cls, training: ScoringSettings) -> "World":
        return cls.from_environment(training.device, "training.device=")

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @contextmanager
    def connected(self, timeout: timedelta, *, even_alone: bool = False) -> Iterator[None]:
        if self.size == 1 and not even_alone:
            yield
            return
        if self.size > 1 and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise UserError(
                f"WORLD_SIZE is {self.size}, but MASTER_ADDR or MASTER_PORT is not set. Start the "
                f"ranks with torchrun, or unset WORLD_SIZE and give --gpus {self.size}."
            )
        # Flags and Python objects travel over gloo, so they never wait for the GPU.
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        store = dist.HashStore() if self.size == 1 else None
        dist.init_process_group(
            backend, timeout=timeout, rank=self.rank, world_size=self.size, store=store
        )
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
                raise UserError(
                    f"Rank {self.rank} lost contact with another rank ({error}). "
                    "Run the same command to continue from the newest checkpoint."
                ) from None
            raise
        except (UserError, tokenstream.Error) as error:
            if self.size > 1 and self.all_raised(error):
                # gloo may abort if left open, but a save may still be running, so close at exit.
                atexit.register(dist.destroy_process_group)
            raise
        # Errors skip this, since a clean shutdown would wait for ranks that may be gone.
        dist.barrier()
        self.meshes.clear()
        dist.destroy_process_group()

    def side_channel(self, timeout: timedelta) -> "World":
        """Return the same ranks with a new process group, for use from another thread."""
        if self.size == 1:
            return self
        group = dist.new_group(backend="gloo", timeout=timeout)
        assert isinstance(group, dist.ProcessGroup)
        return replace(self, group=group)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank and return this rank's result. Any error is raised on all.

        `action` must not wait for other ranks. Checking for errors does not wait for the GPU.
        """
        try:
            result = action()
        except Exception as error:
            self._hear_failures(error)
            raise
        if failure := self._hear_failures(None):
            raise failure
        return result

    def all_raised(self, error: Exception) -> bool:
        """Return whether every rank raised this error, as they do from `each`."""
        return self.size == 1 or _ON_EVERY_RANK in vars(error)

    def together(self, action: Callable[[], T]) -> list[T]:
        """Run `action` as `each` does, and return every rank's result."""
        return self.gather(self.each(action))

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank, and give all ranks its result or its error."""
        results: list[Any] = self.together(action if self.is_leader else lambda: None)
        return results[0]

    def _hear_failures(self, own: Exception | None) -> Exception | None:
        if self.size == 1 or not self.any(own is not None):
            return None
        told = own
        if own and not isinstance(own, UserError | tokenstream.Error):  # It may not pickle.
            told = UserError(f"Rank {self.rank} failed with {own!r}.")
        first = next(filter(None, self.gather(told)))
        vars(own or first)[_ON_EVERY_RANK] = True
        return first

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is true on some rank, without waiting for the GPU."""
        return bool(self.sum(torch.tensor(int(flag), device="cpu")))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            tensor = tensor.clone()
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def concatenate(self, tensor: torch.Tensor) -> torch.Tensor:
        """Join the ranks' equal-sized tensors along the first dimension."""
        if self.size == 1:
            return tensor
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(parts, tensor.contiguous(), self.group)
        return torch.cat(parts)


def _pick_device(kind: str, local_rank: int) -> torch.device:
    if kind == "auto":
        kind = default_kind()
    if kind == "cuda":
        return claim_gpu(local_rank)
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UserError("This machine has no mps device.")
    return torch.device(kind)


def default_kind() -> str:
    """Return "cuda" or "cpu". Refuse a machine with GPUs that PyTorch cannot use."""
    if torch.cuda.is_available():
        return "cuda"
    _refuse_unusable_gpus()
    return "cpu"


def claim_gpu(index: int) -> torch.device:
    """Make GPU `index` this process's device, and check that a kernel runs on it."""
    if not torch.cuda.is_available():
        _refuse_unusable_gpus()
        raise UserError(
            f"This process needs GPU {index}, but PyTorch sees none. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES."
        )
    if index >= (count := torch.cuda.device_count()):
        raise UserError(
            f"This process needs GPU {index}, but PyTorch sees {count} here. "
            f"Give at most --gpus {count}."
        )
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        remedy = _REMEDY if "no kernel image" in cause else "See if nvidia-smi shows it in use."
        raise UserError(
            f"torch {torch.__version__} cannot run on GPU {index}: {cause}. {remedy}"
        ) from None
    return device


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's peak FLOP/s, from its data sheet or else from a timed matmul."""
    is_gpu = device.type == "cuda"
    gpu = gpu_called(torch.cuda.get_device_name(device)) if is_gpu else None
    if gpu and dtype != torch.float32:
        log.info(f"mfu is relative to the {gpu.name}'s stated {gpu.tflops} TFLOP/s.")
        return gpu.flops
    size, dtype = (4096, dtype) if is_gpu else (512, torch.float32)
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    timings = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - started)
    flops = 2 * size**3 / min(timings)
    log.info(f"mfu is relative to a matmul timed on this device: {flops / 1e12:.3g} TFLOP/s.")
    return flops


def _refuse_unusable_gpus() -> None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    # PyTorch counts GPUs even under a driver that is too old, but not if it was built without CUDA.
    drivers = _driver_of_each_gpu()
    if not (count := torch.cuda.device_count() or len(drivers)):
        return
    if cuda := torch.version.cuda:
        least = _DRIVER_FOR_CUDA.get(cuda.partition(".")[0])
        needed = f"NVIDIA driver {least} or later" if least else "an NVIDIA driver that runs it"
        cause = f"It was built for CUDA {cuda}, which needs {needed}."
    else:
        cause = "It was built without CUDA."
    found = f" This machine has driver {drivers[0]}." if drivers else ""
    raise UserError(
        f"There {'is a GPU' if count == 1 else f'are {count} GPUs'} here that torch "
        f"{torch.__version__} cannot use. {cause}{found} {_REMEDY}"
    )


def _driver_of_each_gpu() -> list[str]:
    if not (program := shutil.which("nvidia-smi")):
        return []
    query = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    return [] if answer.returncode else answer.stdout.split()
