"""The matmuls that AMD's CPUs take through oneDNN, here on any CPU and at a small size."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional as F

import fusedloss
from fusedloss import _chunks, _onednn

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="No oneDNN")


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(_onednn, "_is_amd_with_avx512", lambda: True)
    monkeypatch.setattr(_onednn, "_FEWEST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(_onednn, "_BLOCK", 16)
    monkeypatch.setattr(_chunks, "chunk_rows", lambda *_: 40)
    monkeypatch.setattr(_onednn, "onednn_linear", spy := Mock(wraps=_onednn.onednn_linear))
    return spy.call_args_list


LAYOUTS = {
    "plain": lambda weight: weight,
    "transposed": lambda weight: weight.T.contiguous().T,
    "with gaps": lambda weight: F.pad(weight, (0, 3))[:, :-3],
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_loss_and_its_gradients_match_fp64(calls, layout, autocast):
    torch.manual_seed(0)
    head = torch.randn(90, 20, requires_grad=True), torch.randn(50, 20, requires_grad=True)
    labels = torch.randint(50, (90,))
    with torch.autocast("cpu", enabled=autocast):
        ours = fusedloss.cross_entropy(head[0], LAYOUTS[layout](head[1]), labels)
    exact = F.cross_entropy(head[0].double() @ head[1].double().T, labels)

    found, wanted = ((loss.float(), *torch.autograd.grad(loss, head)) for loss in (ours, exact))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
    weights = [call.args[1] for call in calls]
    assert weights
    assert all(weight.is_contiguous() or weight.T.is_contiguous() for weight in weights)
