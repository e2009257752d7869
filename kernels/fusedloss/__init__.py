"""A linear head and its loss as one operation, so that logits exist only a chunk at a time.

Each operation checks its arguments, walks the tokens in chunks (`_chunks`), and hands each chunk
of logits to a back end: Triton kernels on a GPU, or PyTorch operations anywhere (`_backends`).
"""

from fusedloss._chunks import logits_bytes
from fusedloss._cross_entropy import CodebookLoss, codebook_cross_entropy, cross_entropy
from fusedloss._divergence import dimo_bridge, guided_kl, guided_kl_from_logits
from fusedloss._noise import NoiseKey
from fusedloss._sampling import guided_sample, metric_jump

__all__ = [
    "CodebookLoss",
    "NoiseKey",
    "codebook_cross_entropy",
    "cross_entropy",
    "dimo_bridge",
    "guided_kl",
    "guided_kl_from_logits",
    "guided_sample",
    "logits_bytes",
    "metric_jump",
]
