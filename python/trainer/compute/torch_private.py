"""The private parts of PyTorch that the trainer uses. Each raises if PyTorch drops it."""

import torch

multiply_all_ = torch._foreach_mul_

# An attention operator that is missing here would be recomputed without warning.
ATTENTION_OPERATORS = [
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
]


def allow_graphs(count: int) -> None:
    """Let torch.compile keep at least `count` graphs for each function."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, count)


def is_out_of_memory(error: Exception) -> bool:
    """Return whether memory ran out. The CPU's allocator raises only a plain RuntimeError."""
    is_known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_known or "DefaultCPUAllocator" in str(error)


def is_compiler_failure(error: Exception) -> bool:
    from torch._dynamo.exc import ShortenTraceback

    return isinstance(error, ShortenTraceback)


def skip_step_if(fused: torch.optim.Optimizer, condition: torch.Tensor) -> None:
    """Make a fused optimiser skip its step if `condition` holds, as GradScaler does."""
    fused.found_inf = condition.float()  # type: ignore[attr-defined]


def check_skipping() -> None:
    """Test that `skip_step_if` works, since an attribute that is no longer read raises nothing."""
    weight = torch.zeros(1, requires_grad=True)
    weight.grad, optimizer = torch.ones(1), torch.optim.AdamW([weight], fused=True)
    skip_step_if(optimizer, torch.tensor(True))
    optimizer.step()
    if weight.any():
        raise RuntimeError(
            f"The fused optimisers of PyTorch {torch.__version__} would apply gradients that are "
            "not finite. Set training.fused_optimizer=false."
        )
