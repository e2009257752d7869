"""What PyTorch has no public call for. If it drops one, importing fusedloss fails."""

import torch

# Checks a condition without making the host wait for it.
assert_on_device = torch._assert_async
# In a backward pass, whether it was asked to retain the graph.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
