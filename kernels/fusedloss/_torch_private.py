"""What PyTorch has no public call for. If it drops one, the tests fail."""

import torch

# Checks a condition without making the host wait for it.
assert_on_device = torch._assert_async
# In a backward pass, whether it was asked to retain the graph.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return inputs @ weight.T from oneDNN, as `torch.compile` gets it."""
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")
    return product
