"""Find a rank's shard of a tensor, which under FSDP2 is a range of rows, and move tensors."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the rows that this rank holds."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_rows(tensor: torch.Tensor) -> slice:
    """Return which rows this rank holds. As with `torch.chunk`, the last ranks may get none."""
    total = tensor.shape[0] if tensor.ndim else 1
    if not isinstance(tensor, DTensor):
        return slice(0, total)
    mesh = tensor.device_mesh
    share = -(-total // mesh.size(mesh.ndim - 1))
    start = mesh.get_local_rank(mesh.ndim - 1) * share
    return slice(min(start, total), min(start + share, total))


def is_first_copy(tensor: torch.Tensor, rank: int) -> bool:
    """Return True on exactly one of the ranks that hold the same rows."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    return tensor.device_mesh.ndim == 1 or tensor.device_mesh.get_local_rank(0) == 0


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to a device without waiting for the GPU's queued work, as a plain `to` does."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
