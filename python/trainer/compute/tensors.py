"""A rank's part of a tensor. FSDP2 splits along the first dimension, so a part is a row range."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The rows that this rank holds, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: torch.Tensor) -> slice:
    """Where `local(tensor)` lies in the whole. As with `torch.chunk`, late ranks may get none."""
    total = tensor.shape[0] if tensor.ndim else 1
    if not isinstance(tensor, DTensor):
        return slice(0, total)
    mesh = tensor.device_mesh
    share = -(-total // mesh.size(mesh.ndim - 1))
    start = mesh.get_local_rank(mesh.ndim - 1) * share
    return slice(min(start, total), min(start + share, total))


def is_first_copy(tensor: torch.Tensor, rank: int) -> bool:
    """True on exactly one of the ranks that hold the same rows."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    return tensor.device_mesh.ndim == 1 or tensor.device_mesh.get_local_rank(0) == 0


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `to` waits until the GPU has done all its queued work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
