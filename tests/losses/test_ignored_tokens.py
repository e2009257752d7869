"""Whatever weight an ignored token has, it changes nothing for the others."""

import math

import pytest
import torch
from torch.nn import functional

import fusedloss
from tests.losses.reference import randn, tensor


def assert_same_gradients(loss, expected, inputs):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-3, atol=0)
    gradients = (torch.autograd.grad(value, inputs) for value in (loss, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).float().norm() < 3e-3 * theirs.float().norm()


@pytest.mark.parametrize("weight_of_ignored", [1e9, math.inf, math.nan])
@pytest.mark.parametrize("given_as", ["token_weight", "upstream"])
def test_a_sample_without_labels(backend, gpu_precision, weight_of_ignored, given_as):
    """Dividing each sample by its number of labels gives such weights."""
    inputs = hidden, weight = [randn(*s).half().requires_grad_() for s in ((2, 3, 8), (17, 8))]
    labels = tensor([[1, 2, 3], [-100] * 3])
    weights = tensor([[1 / 3], [weight_of_ignored]])
    if given_as == "token_weight":
        options = {"token_weight": weights, "reduction": "sum"}
        loss = fusedloss.cross_entropy(hidden, weight, labels, backend=backend, **options)
    else:
        each = fusedloss.cross_entropy(hidden, weight, labels, reduction="none", backend=backend)
        loss = (each * weights).sum(1)[0]
    expected = functional.cross_entropy(hidden[0].double() @ weight.double().T, labels[0])
    assert_same_gradients(loss, expected, inputs)


def test_a_codebook_without_labels_beside_a_large_count(backend, gpu_precision):
    inputs = hidden, weight = [randn(*s).half().requires_grad_() for s in ((1, 3, 8), (34, 8))]
    labels, counts = tensor([[[1, 2, 3], [-100] * 3]]), tensor([3_000_000, 0])
    loss = fusedloss.codebook_cross_entropy(
        hidden, weight, labels, [1, 1], counts=counts, backend=backend
    )
    expected = functional.cross_entropy(hidden[0].double() @ weight[:17].double().T, labels[0, 0])
    assert_same_gradients(loss * 2e6, expected, inputs)
