"""Choosing this process's device, and what it can do."""

import os
import shutil
import subprocess
import time
from functools import cache

import torch

from trainer.compute.gpus import gpu_called
from trainer.errors import UserError
from trainer.io.terminal import log

# The oldest NVIDIA driver that runs each major version of CUDA.
_DRIVER_FOR_CUDA = {"12": 525, "13": 580}
_REMEDY = (
    "To install a torch that fits this machine, run\n"
    "    pip install uv && uv pip install --reinstall-package torch --torch-backend=auto torch"
)


def default_kind() -> str:
    """Return "cuda" or "cpu". Refuse a machine with GPUs that PyTorch cannot use."""
    if torch.cuda.is_available():
        return "cuda"
    _refuse_unusable_gpus()
    return "cpu"


def claim_gpu(index: int) -> torch.device:
    """Make GPU `index` this process's own, once a kernel has run on it."""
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
    """Return the device's FLOP/s: its data sheet's, or else that of a timed matmul."""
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
