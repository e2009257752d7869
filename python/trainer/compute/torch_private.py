"""What PyTorch has no public call for, in the oldest release that we support.

Each of these raises if PyTorch drops it.
"""

import torch

multiply_all_ = torch._foreach_mul_

# An operator that is missing here would be recomputed in silence.
ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def allow_graphs(count: int) -> None:
    """For each compiled function."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)


def is_out_of_memory(error: Exception) -> bool:
    """The CPU's allocator has no class of error of its own."""
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_known or "DefaultCPUAllocator" in str(error)


def is_compiler_failure(error: Exception) -> bool:
    from torch._dynamo.exc import ShortenTraceback

    return isinstance(error, ShortenTraceback)


def skip_step_if(fused: torch.optim.Optimizer, condition: torch.Tensor) -> None:
    """As PyTorch's GradScaler tells an optimiser, which then decides on the device."""
    fused.found_inf = condition.float()  # type: ignore[attr-defined]


def check_skipping() -> None:
    """Setting an attribute that is no longer read would raise nothing, so try it."""
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], fused=True)
    skip_step_if(optimizer, torch.tensor(True))
    optimizer.step()
    if weight.any():
        raise RuntimeError(
            f"The fused optimisers of PyTorch {torch.__version__} would apply gradients that are "
            "not finite. Set training.fused_optimizer=false."
        )
